import os
import re
import shutil
import sys

import pytest
import torch

from tests.processes import ROOT, error_of, launch, on_ranks
from trl_shaping import ShapedGRPOTrainer
from trl_shaping.cli import main
from trl_shaping.experiments import check
from trl_shaping.experiments.self_check import checking
from trl_shaping.methods import EARS

RAN = ["advantages, with transformers", "update, with sdpa", "update, with eager"]


def passed(output):
    return re.findall(r"^(\w+, with \w+) +pass ", output, re.M)


def test_it_passes_on_one_rank_and_says_what_is_not_available(capsys):
    main(["check", "--use_cpu", "true", "--use_vllm", "false"])
    output = capsys.readouterr().out
    assert passed(output) == RAN
    assert re.search(r"flash_attention_2 +not available +it needs a GPU", output)
    assert all(part in output for part in ("ranks 1", "precision float32", f"torch {torch.__version__}", "trl 1."))


@pytest.mark.slow
def test_it_times_an_architecture_from_its_config_alone(model, tmp_path, capsys):
    shutil.copy(f"{model}/config.json", tmp_path)
    main(
        ["check", "--use_cpu", "true", "--use_vllm", "false", "--model", str(tmp_path), "--max_completion_length", "64"]
    )
    detail = r"gradient norm error .* times as fast as stock .* peak memory .* packed with rectangles"
    assert re.search(rf"{tmp_path} +pass +{detail}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("flags", "message"), [(["--model", "."], "cannot be read"), (["--max_steps", "1"], "at least 2")]
)
def test_bad_settings_are_refused(flags, message, capsys):
    assert message in error_of(["check", *flags], capsys)


def test_it_fails_on_one_wrong_advantage(monkeypatch, capsys):
    compute = EARS.compute_advantages

    def planted(self, groups):
        advantages = compute(self, groups).clone()
        advantages[-1, -1] += 0.01
        return advantages

    monkeypatch.setattr(EARS, "compute_advantages", planted)
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--use_cpu", "true", "--use_vllm", "false"])
    assert re.search(r"advantages, with transformers +fail +advantage error 1.0e-02", capsys.readouterr().out)


@pytest.mark.parametrize("fault", [lambda loss: loss * 1.01, lambda loss: 1 / 0], ids=["wrong size", "crash"])
def test_it_fails_on_a_wrong_update(monkeypatch, fault):
    loss = ShapedGRPOTrainer._compute_loss
    monkeypatch.setattr(ShapedGRPOTrainer, "_compute_loss", lambda *args: fault(loss(*args)))
    assert check(use_cpu=True, use_vllm=False).set_index("check")["result"]["update, with sdpa"] == "fail"


@pytest.mark.slow
def test_it_passes_on_two_ranks():
    output = on_ranks(2, "-m", "trl_shaping", "check", "--use_cpu", "true")
    assert (passed(output), "ranks 2, sharding DDP" in output) == (RAN, True)


@pytest.mark.examples
@pytest.mark.parametrize(("config", "sharding"), [("fsdp2", "FSDP2"), ("zero3", "ZeRO-3")])
def test_it_passes_with_sharding(config, sharding, model):
    options = ["--config_file", ROOT / f"configs/accelerate/{config}.yaml", "--mixed_precision", "no"]
    output = launch(
        2, *options, "--module", __name__, model, env={"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    )
    assert (passed(output), f"ranks 2, sharding {sharding}" in output) == (RAN, True)
    assert re.search(r" pass .* packed with rectangles", output)


if __name__ == "__main__":
    from tests import cpu_sharding
    from tests.overhead import skip_repeated_work

    skip_repeated_work()
    cpu_sharding.allow()
    sys.exit(main(["check", "--use_cpu", "false", "--model", sys.argv[1], "--max_completion_length", "32"]))


@pytest.mark.slow
def test_a_crash_on_one_rank_ends_it_with_the_cause(tmp_path):
    (tmp_path / "crash.py").write_text(
        "import os\n"
        "from trl_shaping.experiments.self_check import checking, check_model\n"
        "checking._SECONDS_FOR_OTHER_RANKS = 3\n"
        "if os.environ['RANK'] == '1':\n"
        "    check_model.token_sum_reward = lambda *args, **kwargs: 1 / 0\n"
        "try:\n"
        "    checking.check()\n"
        "except RuntimeError as error:\n"
        "    with open(__file__ + os.environ['RANK'], 'w') as file:\n"
        "        file.write(str(error))\n"
        "    raise\n"
    )
    with pytest.raises(AssertionError, match="RuntimeError: The check"):
        on_ranks(2, tmp_path / "crash.py")
    assert re.search(
        r"with transformers' failed on rank 1, .*: ZeroDivisionError", (tmp_path / "crash.py1").read_text()
    )


def test_no_kernel_is_downloaded(monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(checking, "_verdicts", lambda planned: [("", "pass", os.environ["USE_HUB_KERNELS"])])
    assert checking.check()["detail"][0] == "NO"
    assert "USE_HUB_KERNELS" not in os.environ
