"""The trainer's forward pass: a pack in, each unmasked token's log-prob and entropy out."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xdapo.config import PolicyLoss
from xdapo.kernels.forwards import using
from xdapo.kernels.selection import Kernels
from xdapo.model.attention import PackedAttention, run_packed
from xdapo.model.backbone import run_plain
from xdapo.model.layout import lay_out
from xdapo.model.logprobs import score_logits
from xdapo.model.probe import ProbeFailure, probe
from xdapo.model.routing import RouteForcer
from xdapo.trainer.head import score_in_chunks
from xdapo.trainer.packing import Pack
from xdapo.trainer.ulysses import RowSlice
from xdapo.types import Ids, Routes


class Scores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor
    values: Tensor  # the critic's, of the state before each token; zeros without one


class Policy(nn.Module):
    """The trunk and the heads in one forward call, so that it can be a sharded model's root."""

    def __init__(
        self,
        model: Any,
        config: PolicyLoss,
        pack_tokens: int,
        team: Any = None,
        replays_routes: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = _value_head(model) if config.critic else None
        self.packs_sequences = False  # until the probe allows it
        self.kernels = Kernels()  # likewise
        self._config = config
        self._pack_tokens = pack_tokens
        self._team = team
        self._forcer = RouteForcer(model) if replays_routes else None

    def probe(self, kernels: Kernels) -> ProbeFailure | None:
        """Returns why the model cannot run packed with these kernels, or None if it can."""
        if self._forcer:
            self._forcer.check()
        return probe(self.model, partial(self._last_logits, kernels))

    def force_routes(self, routes: Routes | None) -> None:
        if self._forcer:
            self._forcer.force(routes)

    def _last_logits(self, kernels: Kernels, sequences: list[Ids]) -> Tensor:
        layout = lay_out(sequences)
        with using(kernels.forwards(self.model)):
            hidden = run_packed(self.model, layout)[[int(path[-1]) for path in layout.paths]]
        head = self.model.get_output_embeddings()
        return nn.functional.linear(hidden, head.weight, head.bias)

    def forward(self, pack: Pack, replays_routes: bool = True) -> Scores:
        given = [sample.rollout.routes for sample in pack.samples] if replays_routes else []
        routes = [own for own in given if own is not None]
        return self._packed(pack, routes) if self.packs_sequences else self._plain(pack, routes)

    def _tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.model.device)

    def _packed(self, pack: Pack, routes: list[Routes]) -> Scores:
        layout = lay_out([sample.inputs for sample in pack.samples], routes)
        paths = dict(zip(pack.samples, layout.paths, strict=True))
        predictions = [
            pack.per_token(lambda sample: paths[sample][-len(sample.rollout.ids) :]),
            pack.per_token(lambda sample: sample.rollout.ids),
            pack.per_token(lambda sample: sample.rollout.temperature),
        ]
        # Where siblings drew the same token from the same context, the head scores it once.
        distinct, copies = np.unique(np.stack(predictions), axis=1, return_inverse=True)
        places, targets = self._tensor(distinct[0]), self._tensor(distinct[1])
        temperatures = self._tensor(distinct[2], torch.float32)
        if self._team is None:
            self.force_routes(layout.routes)
            attention = PackedAttention(layout, self.model.device, self._pack_tokens)
            hidden = run_packed(self.model, layout, attention).index_select(0, places)
            scores = self._score(hidden, targets, temperatures)
        else:
            row = RowSlice(layout, self._team, self.model.device, self._pack_tokens)
            self.force_routes(None if layout.routes is None else row.own(layout.routes))
            own = (row.start <= places) & (places < row.stop)
            hidden = row.hidden_states(self.model).index_select(0, places[own] - row.start)
            ours = self._score(hidden, targets[own], temperatures[own])
            scores = Scores(*(row.join(values, own) for values in ours))
        index = self._tensor(copies.reshape(-1))
        return Scores(*(values[index] for values in scores))

    def _score(self, hidden: Tensor, targets: Tensor, temperatures: Tensor) -> Scores:
        head, chunk_tokens = self.model.get_output_embeddings(), self._config.chunk_tokens
        if self._config.mode == "eager":
            scores = score_logits(head(hidden), targets, temperatures)
        elif fused := self.kernels.head():
            scores = fused(hidden, head.weight, head.bias, targets, temperatures, chunk_tokens)
        else:
            scores = score_in_chunks(hidden, head, targets, temperatures, chunk_tokens)
        values = self._values(hidden) if self.value_head else torch.zeros_like(temperatures)
        return Scores(*scores, values)

    def _values(self, hidden: Tensor) -> Tensor:
        assert self.value_head
        values: Tensor = self.value_head(hidden)[:, 0].float()
        return values

    def _plain(self, pack: Pack, routes: list[Routes]) -> Scores:
        parts = []
        options: dict[str, Any] = {"output_hidden_states": bool(self.value_head)}
        for index, sample in enumerate(pack.samples):
            rollout, count = sample.rollout, len(sample.rollout.ids)
            self.force_routes(routes[index] if routes else None)
            output = run_plain(
                self.model, self._tensor(sample.inputs), count, use_cache=False, **options
            )
            mask = self._tensor(rollout.mask, torch.bool)
            targets = self._tensor(rollout.ids)[mask]
            temperatures = torch.full_like(targets, rollout.temperature, dtype=torch.float32)
            scores = score_logits(output.logits[0, -count:][mask], targets, temperatures)
            values = torch.zeros_like(temperatures)
            if self.value_head:
                values = self._values(output.hidden_states[-1][0, -count:][mask])
            parts.append((*scores, values))
        return Scores(*map(torch.cat, zip(*parts, strict=True)))


def _value_head(model: Any) -> nn.Linear:
    """Zero at first: that needs no seed, and sends no noise into the trunk."""
    head = nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head
