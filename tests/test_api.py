"""The Python API as editors and type checkers see it."""

import inspect
import typing

import pytest

import tvm_vx
from tvm_vx.options import OptionKeywords


def keywords(call):
    parameters = inspect.signature(call, eval_str=True).parameters.values()
    return {each.name: (each.annotation, each.default) for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_the_keywords_are_the_fields_of_options():
    assert typing.get_type_hints(OptionKeywords) == typing.get_type_hints(tvm_vx.Options)


@pytest.mark.parametrize("name", [name for name in tvm_vx.__all__ if name.islower()])
def test_no_public_call_hides_its_options(name):
    parameters = inspect.signature(getattr(tvm_vx, name)).parameters.values()
    assert {each.annotation for each in parameters if each.kind is each.VAR_KEYWORD} <= {typing.Unpack[OptionKeywords]}


@pytest.mark.parametrize("name", ["run", "verify"])
def test_each_keyword_of_a_runner_is_offered(name):
    offered = {key: value for key, value in keywords(tvm_vx.Runner).items() if key != "checks"}
    assert offered.items() <= keywords(getattr(tvm_vx, name)).items()
