"""Look at, keep or replace the hidden states that go into modules and come out of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from .stream import first_states


@contextmanager
def watching(
    modules: Iterable[nn.Module], see: Callable[[Any, Tensor], Any], *, inputs: bool = False, first: bool = False
) -> Iterator[None]:
    """Call `see(module, states)` with each output, or each input. A tensor that it returns takes their place.

    With `first` it runs before the module's other hooks, and so an attention's input has no ghost yet.
    """

    def see_input(module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (new := see(module, args[0] if args else kwargs["hidden_states"])) is None:
            return None
        return ((new, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": new})

    def see_output(module: nn.Module, args: Any, output: Any) -> Any:
        if (states := first_states(output)) is None:
            return None
        new = see(module, states)
        return new if new is None or isinstance(output, Tensor) else (new, *output[1:])

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_pre_hook(see_input, with_kwargs=True, prepend=first)
                if inputs
                else module.register_forward_hook(see_output, prepend=first)
            )
        yield


@contextmanager
def capturing(
    modules: Iterable[nn.Module], keep: Callable[[Tensor], Tensor] = lambda states: states, **where: bool
) -> Iterator[dict[nn.Module, list[Tensor]]]:
    """Yield a dictionary that fills with `keep(states)` for each call, by module, in order of running."""
    kept: dict[nn.Module, list[Tensor]] = {}
    with watching(modules, lambda module, states: kept.setdefault(module, []).append(keep(states)), **where):
        yield kept
