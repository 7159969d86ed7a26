"""The optimizer that `prepare` returns."""

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from accelerate.utils import broadcast_object_list  # type: ignore[import-untyped]

from shardwise import _adapter_api as api
from shardwise.integrations.accelerate._replacing import replaced
from shardwise.integrations.accelerate._roll_call import roll_call


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Wraps the user's optimizer, which may be sharded only later, when its model is prepared.

    It also has the methods of the sharded optimizer, such as `stats`.
    """

    def __getattr__(self, name: str) -> Any:
        # Of private names only the link, or torch would take the wrapped one's hooks for ours.
        if name == "_sharded" and "optimizer" in vars(self):
            return api.link_of(self.optimizer)
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(api.sharded_form(self.optimizer) or self.optimizer, name)

    def step(self, closure: Any = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        roll_call().train()
        try:
            return self._scaled_step(closure) if self.scaler else self.optimizer.step(closure)
        finally:
            roll_call().begin()

    def _scaled_step(self, closure: Any) -> Any:
        plain = self.optimizer.step

        def taken(*args: Any, **kwargs: Any) -> Any:
            self._is_overflow = False
            return plain(*args, **kwargs)

        self._is_overflow = True
        with replaced(self.optimizer, step=taken):
            result = self.scaler.step(self.optimizer, closure)
        self.scaler.update()
        return result

    def state_dict(self) -> Any:
        """The whole state, as in a stock run, and not this rank's shards."""
        if not api.gives_shards(self.optimizer):
            return self.optimizer.state_dict()
        return roll_call().request(_whole_state, self)

    def load_state_dict(self, state_dict: Any) -> None:
        if api.gives_shards(self.optimizer):
            api.load_optimizer_state(self.optimizer, state_dict)
        else:
            self.optimizer.load_state_dict(state_dict)


def _whole_state(prepared: PreparedOptimizer, callers: list[int]) -> Any:
    state = api.whole_optimizer_state(prepared.optimizer)
    return state if callers == [0] else broadcast_object_list([state])[0]
