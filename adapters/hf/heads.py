"""Model classes for checkpoints that are a standard backbone under a head of their own."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
from transformers import CONFIG_MAPPING, MODEL_MAPPING, PreTrainedConfig

from adapters.hf.recipes import Head, at_last_token
from engine.errors import InputError

# By the `model_type` in config.json: classifiers that transformers has no class for.
ARCHITECTURES: Mapping[str, Head] = {
    "gpt_neox_reward_model": Head("out_proj", bias=True, backbone="gpt_neox"),
    "olmoe": Head("score"),
}
_BACKBONES = {"gpt_neox_reward_model": "gpt_neox"}


def written_config(name: str, revision: str | None) -> dict[str, Any]:
    config: dict[str, Any] = PreTrainedConfig.get_config_dict(name, revision=revision)[0]
    return config


def load_with_head(head: Head, name: str, **arguments: Any) -> Any:
    written = written_config(name, arguments["revision"])
    if written.get("pooling") == "mean":
        raise InputError(f"{name} pools by the mean, and its head is built in for the last token")
    architecture = written.pop("model_type")
    config = CONFIG_MAPPING[_BACKBONES.get(architecture, architecture)].from_dict(written)
    model_class = _with_head(MODEL_MAPPING[type(config)], head)
    return model_class.from_pretrained(name, config=config, **arguments)


def _with_head(backbone: Any, head: Head) -> Any:
    family: Any = backbone.__base__  # LlamaPreTrainedModel, for LlamaModel

    class RewardModel(family):  # type: ignore[misc]
        base_model_prefix = head.backbone

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.add_module(head.backbone, backbone(config))
            outer, *inner = head.name.split(".")
            layers = _layers(head, config)
            for name in reversed(inner):
                layers = torch.nn.ModuleDict({name: layers})
            self.add_module(outer, layers)
            self.post_init()

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            states = self.base_model(input_ids=input_ids, attention_mask=attention_mask)[0]
            return self.get_submodule(head.name)(at_last_token(states, attention_mask))

    # transformers reads a class's module to learn which kinds of attention it supports.
    RewardModel.__module__ = backbone.__module__
    return RewardModel


def _layers(head: Head, config: Any) -> Any:
    layers = []
    for inputs, outputs in pairwise([config.hidden_size, *head.hidden(config), 1]):
        layers += [torch.nn.Linear(inputs, outputs, bias=head.bias), torch.nn.ReLU()]
    return layers[0] if len(layers) == 2 else torch.nn.Sequential(*layers[:-1])
