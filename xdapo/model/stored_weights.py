"""Reads single weights of a model from its safetensors files, or only some of their rows.

Names and shapes on disk may differ from the model's: experts, for one, are stored apart and used
stacked. Transformers' own table of conversions says how.
"""

import copy
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from xdapo.errors import InputError
from xdapo.model.tensor_files import read_tensor, shapes_in
from xdapo.model.weights import named_weights

_ALL = slice(None)
_INDEX = "model.safetensors.index.json"


@dataclass
class _Recipe:
    """Says which stored tensors make a weight, and how."""

    name: str  # of the weight; of the first, if the converter makes several
    converter: Any  # None if one stored tensor is the weight
    keys: dict[str, list[str]] = field(default_factory=dict)  # by the converter's source pattern

    @property
    def stacks_rows(self) -> bool:
        """Whether each row of the weight comes from stored tensors of its own, as an expert's."""
        first, *others = self.converter.operations
        is_joined_inside = all(type(op) is Concatenate and op.dim > 0 for op in others)
        return type(first) is MergeModulelist and first.dim == 0 and is_joined_inside


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that `from_pretrained` would read, if there are any."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if (index := folder / _INDEX).is_file():
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    return []


class StoredWeights:
    """Gives a model's weights from the files in its folder, by their names in the model.

    It reads only the files' headers at first, and refuses files that do not fit `skeleton`.
    """

    def __init__(self, folder: Path, skeleton: PreTrainedModel) -> None:
        self._folder = folder
        self._skeleton = skeleton
        by_file, path = {}, folder / _INDEX
        try:
            for path in weight_files(folder):
                by_file[path] = shapes_in(path)
        except (OSError, ValueError, LookupError, SafetensorError) as error:
            raise self._error(f"{path.name}: {error}") from None
        self._files = {key: path for path, shapes in by_file.items() for key in shapes}
        self._recipes: dict[str, _Recipe] = {}
        self._shapes: dict[str, torch.Size] = {}

        def placeholder(key: str) -> Tensor:
            return torch.empty(by_file[self._files[key]][key], device="meta")

        for recipe in self._find_recipes():
            for name, tensor in self._convert(recipe, placeholder).items():
                self._recipes[name], self._shapes[name] = recipe, tensor.shape
        self._sources = self._find_sources()

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, rows: slice = _ALL) -> Tensor:
        """Returns rows of a weight in the dtype that is stored. Copy them to keep them."""
        first, *tied = self._sources[name]
        tensor = self._read(first, rows)
        for other in tied:
            if not torch.equal(tensor, self._read(other, rows).to(tensor.dtype)):
                raise self._error(
                    f"its config ties {other} to {first}, but they differ. Set "
                    "tie_word_embeddings to false in its config.json"
                )
        return tensor

    def breaks_a_tie(self) -> bool:
        """Returns whether weights that the model's config ties are stored with different values."""
        return any(
            not torch.equal(self._read(first, _ALL).float(), self._read(other, _ALL).float())
            for first, *tied in self._sources.values()
            for other in tied
        )

    def _read(self, name: str, rows: slice) -> Tensor:
        recipe, shape = self._recipes[name], self._shapes[name]
        if shape and not range(shape[0])[rows]:
            return torch.empty(0, *shape[1:])
        if not recipe.converter:
            key = recipe.keys[""][-1]
            return read_tensor(self._files[key], key, rows if shape else None)
        if recipe.stacks_rows:
            keys = {pattern: keys[rows] for pattern, keys in recipe.keys.items()}
            recipe, rows = _Recipe(recipe.name, recipe.converter, keys), _ALL
        return self._convert(recipe, lambda key: read_tensor(self._files[key], key))[name][rows]

    def _convert(self, recipe: _Recipe, read: Any) -> dict[str, Tensor]:
        """Returns the weights that a recipe makes of the tensors that `read` gives for its keys."""
        if not recipe.converter:
            return {recipe.name: read(recipe.keys[""][-1])}
        converter = copy.deepcopy(recipe.converter)  # it collects the tensors
        for pattern, keys in recipe.keys.items():
            for key in keys:
                converter.add_tensor(recipe.name, key, pattern, partial(read, key))
        try:
            made = converter.convert(recipe.name, self._skeleton, self._skeleton.config)
        except (RuntimeError, ValueError) as error:
            raise self._error(f"its tensors do not make up {recipe.name}: {error}") from None
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

    def _find_recipes(self) -> list[_Recipe]:
        """Groups the stored tensors by the weight that they go into, as `from_pretrained` does."""
        transforms = get_model_conversion_mapping(self._skeleton)
        renamings = [item for item in transforms if isinstance(item, WeightRenaming)]
        converters = [item for item in transforms if isinstance(item, WeightConverter)]
        by_pattern = {pattern: item for item in converters for pattern in item.source_patterns}
        prefix, wanted = self._skeleton.base_model_prefix, self._skeleton.state_dict()
        recipes: dict[str, _Recipe] = {}
        for key in sorted(self._files, key=dot_natural_key):  # expert 10 comes after expert 9
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                recipe = recipes.setdefault(name, _Recipe(name, by_pattern.get(pattern)))
                recipe.keys.setdefault(pattern or "", []).append(key)
        return list(recipes.values())

    def _find_sources(self) -> dict[str, list[str]]:
        """Returns the names under which each weight is stored: a tied one may have two."""
        aliases = defaultdict(list)
        for name, tensor in self._skeleton.state_dict(keep_vars=True).items():
            if name in self._recipes:
                aliases[tensor].append(name)
                if (stored := self._shapes[name]) != tensor.shape:
                    raise self._error(
                        f"its {name} has the shape {tuple(stored)}, where its config gives "
                        f"{tuple(tensor.shape)}"
                    )
        optional = self._skeleton._keys_to_ignore_on_load_missing or ()
        sources, missing = {}, []
        for name, weight in named_weights(self._skeleton).items():
            if weight in aliases:
                sources[name] = aliases[weight]
            elif weight.requires_grad or not any(re.search(rule, name) for rule in optional):
                missing.append(name)
        if missing:
            raise InputError(f"{self._folder} lacks {len(missing)} weights, such as {min(missing)}")
        return sources

    def _error(self, cause: str) -> InputError:
        return InputError(f"cannot load the weights of the model {self._folder}: {cause}")
