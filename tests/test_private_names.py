"""The private names of torch and tensordict are used in one module each."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest
import tensordict
import torch
from torch.nested._internal.nested_tensor import NestedTensor

import tqasync

SOURCE = Path(tqasync.__file__).parent
LIBRARIES = {"torch", "tensordict"}
OWNERS = {"_codec/torch_private.py", "_codec/tensordict_private.py"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


@cache
def library_attributes():
    """The attributes of the libraries' values, except those that also name a method of ours."""
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    jagged = NestedTensor(torch.zeros(1), torch.tensor([0, 1]))
    values = jagged, tensordict.TensorDict(), tensordict.NonTensorData(0)
    return {name for value in values for name in dir(value)} - set(re.findall(r"def (\w+)", source))


def private_uses(text):
    """The private names that a module imports from the libraries, or reaches through them."""
    nodes, attributes = list(ast.walk(ast.parse(text))), library_attributes()
    imported, used = set(), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] in LIBRARIES:
                imported.add(alias.asname or alias.name.partition(".")[0])
                used.update(path)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root = root_of(node)
            if root in imported or (node.attr in attributes and ast.unparse(node.value) != "self"):
                used.add(node.attr)
        elif isinstance(node, ast.Call) and root_of(node.func) in imported:
            used.update(keyword.arg or "" for keyword in node.keywords)
    return set(filter(is_private, used))


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def test_only_two_modules_use_private_names():
    uses = {
        str(path.relative_to(SOURCE)): private_uses(path.read_text())
        for path in SOURCE.rglob("*.py")
    }
    assert {path: names for path, names in uses.items() if names and path not in OWNERS} == {}
    assert all(uses[path] for path in OWNERS)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch.utils.data._utils import worker", "_utils"),
        ("from torch.utils.data import _utils as utils", "_utils"),
        ("import torch as t; t.cuda._lazy_init()", "_lazy_init"),
        ("from tensordict import TensorDict; TensorDict({}, _checks=False)", "_checks"),
        ("batch['x']._ragged_idx", "_ragged_idx"),
        ("self.batch._tensordict", "_tensordict"),
    ],
)
def test_each_form_of_use_is_found(text, name):
    assert private_uses(text) == {name}
