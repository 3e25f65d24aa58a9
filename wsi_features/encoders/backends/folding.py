"""Folding each batch norm into the convolution before it, which saves a pass over the activations."""

import copy
from collections import Counter
from collections.abc import Iterator

from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from wsi_features.encoders.backends.network import Network

# Exact classes, since a subclass may do anything, as timm's StdConv2d standardises its weights.
_CONVOLUTIONS = ("torch.nn.modules.conv.Conv2d", "timm.layers.conv2d_same.Conv2dSame")
_PLAIN_NORM = "torch.nn.modules.batchnorm.BatchNorm2d"
_NORM_WITH_ACTIVATION = "timm.layers.norm_act.BatchNormAct2d"


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules())


def folded(network: Network) -> Network | None:
    """Return a folded copy that shares the other weights, or None if there is nothing to fold.

    The caller must check the copy's values. Copying and tracing run the model's own code, which may raise anything.
    """
    if not has_batch_norm(network):
        return None
    # Tracing can leave its proxies in a module's attributes, so it gets a copy of its own.
    pairs = list(_pairs(_copy_sharing_weights(network).module, "module"))
    if not pairs:
        return None
    result = _copy_sharing_weights(network)
    for convolution_name, norm_name in pairs:
        convolution = result.get_submodule(convolution_name)
        norm = result.get_submodule(norm_name)
        assert isinstance(convolution, nn.Conv2d)
        assert isinstance(norm, nn.BatchNorm2d)
        result.set_submodule(convolution_name, fuse_conv_bn_eval(convolution, norm))
        result.set_submodule(norm_name, _rest_of(norm))
    return result.eval()


def _copy_sharing_weights(network: Network) -> Network:
    return copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})


def _rest_of(norm: nn.Module) -> nn.Module:
    """Return what the layer does after it has normalised."""
    if _class_name(norm) == _NORM_WITH_ACTIVATION:
        return nn.Sequential(norm.get_submodule("drop"), norm.get_submodule("act"))
    return nn.Identity()


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Conv2d | nn.BatchNorm2d) or super().is_leaf_module(module, name)


def _pairs(module: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    """Name each convolution whose output goes only to a batch norm, and that batch norm."""
    try:
        graph = _Tracer().trace(module)
    except Exception:  # noqa: BLE001  it branches on its input, for example, but its parts may not
        for name, child in module.named_children():
            if has_batch_norm(child):
                yield from _pairs(child, f"{prefix}.{name}")
        return
    layers = {node: module.get_submodule(str(node.target)) for node in graph.nodes if node.op == "call_module"}
    calls = Counter(layers.values())
    for node, layer in layers.items():
        if len(node.users) != 1:
            continue
        (user,) = node.users
        if user not in layers:
            continue
        next_layer = layers[user]
        are_used_once = calls[layer] == 1 and calls[next_layer] == 1
        if are_used_once and _can_fold(layer, next_layer):
            yield f"{prefix}.{node.target}", f"{prefix}.{user.target}"


def _can_fold(convolution: nn.Module, norm: nn.Module) -> bool:
    return (
        _class_name(convolution) in _CONVOLUTIONS
        and _class_name(norm) in (_PLAIN_NORM, _NORM_WITH_ACTIVATION)
        and norm.running_mean is not None
        and not any(layer.training or layer._forward_hooks or layer._forward_pre_hooks for layer in (convolution, norm))
    )


def _class_name(layer: nn.Module) -> str:
    # By name, because importing timm takes seconds.
    return f"{type(layer).__module__}.{type(layer).__name__}"
