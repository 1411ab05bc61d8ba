"""Give one module a subclass of its own class, as torch's `parametrize` does, so that its methods run in a block.

A pair of hooks cannot do that safely: Ctrl-C skips the second, and a method that is called directly skips both.
"""

import functools
import inspect
from typing import Any

from torch import nn

from ..internals import Function
from .hooks import ATTRIBUTE

STOCK = "_ghostprefix_stock_class"
_MIXINS = "_ghostprefix_mixins"


def extend(module: nn.Module, *mixins: type) -> None:
    """Give a module a subclass of the same name, whose methods run through its hooks' `around`."""
    if not hasattr(type(module), STOCK) or not set(mixins) <= set(getattr(type(module), _MIXINS)):
        restore(module)
        stock: Any = type(module)
        module.__class__ = _subclass(stock, mixins)


def restore(module: nn.Module) -> None:
    """Give a module its stock class back.

    If another library has put its own subclass on top, ours stays, and does nothing without hooks.
    """
    if stock := vars(type(module)).get(STOCK):
        module.__class__ = stock


def is_extended(module: nn.Module) -> bool:
    """Return whether calls go through the subclass.

    A `forward` that is set on the module itself, as accelerate's is, may go round it.
    """
    return hasattr(type(module), STOCK) and "forward" not in module.__dict__


def methods_of(cls: type) -> dict[str, Function]:
    """Return the methods that a class has beyond those of any `nn.Module`."""
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member)
        and member is not getattr(nn.Module, name, None)
        and (name in ("forward", "__call__") or not (name.startswith("__") or hasattr(nn.Module, name)))
    }


@functools.cache
def _subclass(stock: Any, mixins: tuple[type, ...]) -> Any:
    def reduce(module: nn.Module, protocol: int) -> Any:
        return _empty, (stock, mixins), *stock.__reduce_ex__(module, max(protocol, 2))[2:]

    def extra_repr(module: nn.Module) -> str:
        ghosts = (hooks.describe() for hooks in vars(module).get(ATTRIBUTE, ()))
        return ", ".join(filter(None, (stock.extra_repr(module), *ghosts)))

    members: dict[str, Any] = {name: _through_hooks(method) for name, method in methods_of(stock).items()}
    properties = inspect.getmembers(stock, _is_a_property_that_attends)
    members |= {name: each.getter(_through_hooks(each.fget)) for name, each in properties} | {"extra_repr": extra_repr}
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    # A mixin lends its methods. As a second base, it would not fit every class's layout in memory.
    members |= {name: method for mixin in mixins for name, method in vars(mixin).items() if inspect.isfunction(method)}
    own = {"__reduce_ex__": reduce, STOCK: stock, _MIXINS: mixins}
    return type(stock)(stock.__name__, (stock,), members | names | own)


def _is_a_property_that_attends(member: Any) -> bool:
    names = member.fget.__code__.co_names if type(member) is property and inspect.isfunction(member.fget) else ()
    return "softmax" in names or "scaled_dot_product_attention" in names


def _empty(stock: Any, mixins: tuple[type, ...]) -> Any:
    """Return an uninitialised module of the subclass. Pickles call this by its name."""
    return object.__new__(_subclass(stock, mixins))


def _through_hooks(method: Function) -> Function:
    @functools.wraps(method)
    def run(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if ATTRIBUTE not in self.__dict__:
            return method(self, *args, **kwargs)
        return getattr(self, ATTRIBUTE)[0].around(self, method, args, kwargs)

    return run
