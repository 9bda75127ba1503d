"""The unions of messages, which are written by hand."""

from typing import get_args

from tqasync import _wire as wire


def subclasses(base):
    return {kind for direct in base.__subclasses__() for kind in (direct, *subclasses(direct))}


def test_every_message_is_in_the_union_of_one_direction():
    to_controller, to_client = set(get_args(wire.ToController)), set(get_args(wire.ToClient))
    tagged = {kind for kind in subclasses(wire.Message) if kind.__struct_config__.tag}
    assert to_controller ^ to_client == tagged
    assert subclasses(wire.RpcRequest) <= to_controller
    assert subclasses(wire.Reply) & tagged <= to_client
