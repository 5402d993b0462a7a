"""The rules of docs/architecture.md that can be checked."""

import ast
import functools
import gc
import types
from collections import defaultdict
from importlib.util import resolve_name

from trl_shaping import EARSConfig, EARSTrainer

from .processes import ROOT

LAYERS = "_utils functional answers tasks embeddings agents sampling runs rollouts methods symptoms reward_model"
LAYERS = [*LAYERS.split(), "rewards", "trainers", "evaluation", "analysis", "experiments", "cli"]
SOURCES = {
    path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in ROOT.glob("trl_shaping/**/*.py")
    if not path.relative_to(ROOT).parts[1].startswith("__")
}


def test_a_package_imports_only_from_those_before_it():
    assert {parts[1] for parts in SOURCES} == set(LAYERS)
    for parts, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = resolve_name("." * node.level + (node.module or ""), ".".join(parts[:-1])).split(".")
                assert target[1:] == [] or LAYERS.index(target[1]) <= LAYERS.index(parts[1]), (parts, target)


def test_a_class_or_function_that_is_shared_has_a_name_of_its_own():
    places = defaultdict(list)
    for parts, tree in SOURCES.items():
        if parts[1] == "cli" or parts[1:3] == ("evaluation", "metrics"):  # `evaluate` names a metric after its class
            continue
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_"):
                places[node.name].append(parts)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_no_collaborator_holds_the_trainer(build):
    trainer = build(EARSTrainer, EARSConfig, settings={"max_steps": 1, "share_prompts": True, "log_rollouts": True})
    trainer.train()
    assert (trainer._batch, trainer._loss) == (None, None)
    ours = [part for part in vars(trainer).values() if type(part).__module__.startswith("trl_shaping")]
    assert len(ours) > 5
    seen, waiting = set(), ours
    while waiting:
        part = waiting.pop()
        assert part is not trainer
        is_followed = isinstance(part, dict | list | tuple | types.MethodType | functools.partial)
        if id(part) not in seen and (is_followed or type(part).__module__.startswith("trl_shaping")):
            seen.add(id(part))
            waiting += gc.get_referents(part)
