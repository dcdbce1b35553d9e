"""Finds the keyword arguments on which a callback's result can depend."""

import dis
import inspect
from collections.abc import Callable
from typing import Any


def find_used_parameters(callback: Callable[..., Any]) -> set[str] | None:
    """Return the parameters that the body of `callback` references, or None if it may read any keyword argument."""
    if not (inspect.isfunction(callback) or inspect.ismethod(callback)) or "locals" in callback.__code__.co_names:
        return None
    parameters = inspect.getargs(callback.__code__)
    referenced_names = set(callback.__code__.co_cellvars)
    for instruction in dis.get_instructions(callback):
        if instruction.opcode in dis.haslocal:  # a superinstruction has a tuple of two names
            operand = instruction.argval
            referenced_names.update(operand if isinstance(operand, tuple) else [operand])
    return None if parameters.varkw in referenced_names else referenced_names.intersection(parameters.args)
