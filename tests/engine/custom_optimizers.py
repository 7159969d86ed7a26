"""Optimizers with the habits of third-party ones."""

import inspect
import random
from collections import defaultdict

import torch
from torch.optim import Optimizer


class Simple(Optimizer):
    """Subclasses say what happens to one parameter that has a gradient."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    def params(self):
        return [param for group in self.param_groups for param in group["params"]]

    def begin(self, params):
        pass

    @torch.no_grad()
    def step(self, closure=None):
        self.begin([param for param in self.params() if param.grad is not None])
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.update(param, self.state[param], group)

    def update(self, param, state, group):
        param.sub_(param.grad, alpha=group["lr"])


def moving_average(state, value):
    return state.setdefault("average", torch.zeros_like(value)).lerp_(value, 0.2)


class Lion(Simple):
    def update(self, param, state, group):
        param.sub_(moving_average(state, param.grad).sign(), alpha=group["lr"])


class Lars(Simple):
    def update(self, param, state, group):
        trust = (param.norm() + 0.1) / (param.grad.norm() + 0.1)
        param.sub_(moving_average(state, trust * param.grad), alpha=group["lr"])


class AssignsData(Simple):
    def update(self, param, state, group):
        param.data = param.data - group["lr"] * param.grad.data


class KnowsItsParameters(Simple):
    """By identity and by an attribute."""

    def __init__(self, params):
        super().__init__(params)
        self.rates = {id(param): 1 / (1 + index) for index, param in enumerate(self.params())}
        for param in self.params():
            param.boost = param.dim()

    def update(self, param, state, group):
        param.sub_(param.grad, alpha=group["lr"] * self.rates[id(param)] * param.boost)


class ReadsNames(Simple):
    def __init__(self, params):
        super().__init__([(str(index), param) for index, param in enumerate(params)])

    def update(self, param, state, group):
        names = dict(zip(group["params"], group["param_names"], strict=False))
        param.sub_(param.grad, alpha=group["lr"] / (1 + int(names[param])))


class KeepsItsOwnList(Simple):
    def __init__(self, params):
        super().__init__(params)
        self.own = self.params()

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.own:
            if param.grad is not None:
                param.sub_(0.05 * param.grad / param.grad.std(0).sum())


class CountsSteps(Simple):
    """In the object, in a group, beside the parameters' state, and in it."""

    count = 0

    def begin(self, params):
        self.count += 1
        self.state["count"] = self.state.get("count", 0) + 1
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1

    def update(self, param, state, group):
        state["count"] = state.get("count", 0) + 1
        total = self.count + self.state["count"] + group["count"] + state["count"]
        param.sub_(param.grad, alpha=1 / total)

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]
        super().load_state_dict(saved)


class Anchored(Simple):
    """Its constructor copies the weights."""

    def __init__(self, params):
        super().__init__(params)
        for param in self.params():
            self.state[param]["anchor"] = param.detach().clone()

    def update(self, param, state, group):
        param.sub_(param.grad + param - state["anchor"], alpha=group["lr"])


class ScheduleFree(Simple):
    """The model holds the average in `eval`, and a point between it and `z` in `train`."""

    training = False

    def update(self, param, state, group):
        assert self.training
        z = state.setdefault("z", param.clone())
        z.sub_(param.grad, alpha=group["lr"])
        param.lerp_(z, 0.3)

    @torch.no_grad()
    def switch(self, training, weight):
        for param in self.params() if training != self.training else ():
            if "z" in self.state[param]:
                param.lerp_(self.state[param]["z"], weight)
        self.training = training

    def train(self):
        self.switch(True, 0.2)

    def eval(self):
        self.switch(False, -0.25)


class Lookahead(Simple):
    def __init__(self, params):
        self.inner = torch.optim.SGD(params, lr=0.1, momentum=0.9)
        super().__init__(self.inner.param_groups)
        self.param_groups = self.inner.param_groups

    def begin(self, params):
        for param in params:
            self.state[param].setdefault("slow", param.clone())
        self.inner.step()

    def update(self, param, state, group):
        state["count"] = state.get("count", 0) + 1
        if state["count"] % 2 == 0:
            param.copy_(state["slow"].lerp_(param, 0.5))

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": super().state_dict()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved["slow"])
        self.inner.load_state_dict(saved["fast"])
        self.param_groups = self.inner.param_groups


class BareLookahead(Lookahead):
    """Like many wrappers, it never calls `Optimizer.__init__`."""

    def __init__(self, params):
        self.inner = torch.optim.SGD(params, lr=0.1, momentum=0.9)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.state = defaultdict(dict)

    @torch.no_grad()
    def step(self, closure=None):
        inspect.unwrap(Simple.step)(self)  # without the wrapper that runs hooks

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)


class Noisy(Simple):
    def update(self, param, state, group):
        param.add_(torch.randn_like(param), alpha=1 + random.random() / 1e3)


class NeedsAParameter(Simple):
    def begin(self, params):
        self.device = self.param_groups[-1]["params"][0].device


class GlobalTrustRatio(Simple):
    def begin(self, params):
        weights = torch.nn.utils.get_total_norm(params)
        self.factor = weights / (torch.nn.utils.get_total_norm([p.grad for p in params]) + 1e-6)

    def update(self, param, state, group):
        param.sub_(self.factor * param.grad, alpha=group["lr"])


class GlobalClip(Simple):
    def begin(self, params):
        torch.nn.utils.clip_grad_norm_(params, 1000)


class ClipsVectorsTogether(Simple):
    def begin(self, params):
        torch.nn.utils.clip_grad_norm_([param for param in params if param.dim() == 1], 1)


class Prodigy(Simple):
    """One step size for all, grown from almost nothing by the distance travelled."""

    distance = 1e-9

    def begin(self, params):
        for param in params:
            self.state[param].setdefault("start", param.clone())
        travelled = torch.nn.utils.get_total_norm([p - self.state[p]["start"] for p in params])
        self.distance = max(self.distance, min(float(travelled) / self.param_groups[0]["lr"], 1e-7))

    def update(self, param, state, group):
        param.sub_(param.grad.sign(), alpha=self.distance * group["lr"])


class Sam(Simple):
    def step(self, closure=None):
        closure()
        super().step()


class OptionalSam(Simple):
    """With a closure, it takes the gradient at a second point."""

    def step(self, closure=None):
        if closure:
            closure()
            super().step()
            closure()
        super().step()
