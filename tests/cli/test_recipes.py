from tests.processes import ROOT, error_of
from trl_shaping.cli import main


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_list_gives_each_recipe_with_its_command_and_hardware(capsys):
    main(["recipes"])
    listed = capsys.readouterr().out
    assert "papers/vane/table1.yaml: sweep, on 8 GPUs of 80 GB, with accelerate/fsdp2.yaml\n    VANE, Table 1" in listed
    assert {file.name for file in contents(ROOT / "configs") if str(file) not in listed} == {"common.yaml"}


def test_a_copy_is_whole_and_never_replaces_an_edit(tmp_path, capsys):
    for _ in range(2):
        main(["recipes", "--copy", str(tmp_path)])
    assert contents(tmp_path) == contents(ROOT / "configs")
    (tmp_path / "study.yaml").write_text("mine")
    assert "study.yaml' differs from the recipe" in error_of(["recipes", "--copy", str(tmp_path)], capsys)
    assert (tmp_path / "study.yaml").read_text() == "mine"
