"""Other trainers' logs and plain files, turned into a rollout log of ours."""
