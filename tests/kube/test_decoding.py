import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuctl.errors import InputError
from gpuctl.kube.decoding import decode, decode_page, shallow
from gpuctl.objects.pods import Pod
from tests.kube.fakes import DEEP, pod, pod_list


@pytest.mark.parametrize(
    "odd",
    [DEEP, '{"f:a":' * 9000 + "{}" + "}" * 9000, r'"\ud800 \\ud800 \ud83d\ude00"', '"\udcff"'],
    ids=["deep lists", "deep objects", "half a surrogate pair", "broken UTF-8"],
)
def test_a_pod_is_read_whole_whatever_its_managed_fields_hold(odd):
    page = decode_page(pod_list(pod("a"), pod("odd", fields=odd), pod("b")), Pod, pytest.fail)
    assert page.items == [decode(pod(name), Pod) for name in ("a", "odd", "b")]
    assert decode(pod("odd", fields=odd), Pod) == page.items[1]
    raws = decode_page(pod_list(pod("odd", fields=odd)), msgspec.Raw, pytest.fail).items
    assert decode(raws[0], Pod) == page.items[1]


def test_an_item_of_the_wrong_type_is_named_and_the_rest_are_kept():
    skipped = []
    body = pod_list(pod("bad", priority='"high"', fields=DEEP), b"7", pod("good", priority="null"))
    assert [each.key for each in decode_page(body, Pod, skipped.append).items] == ["ml/good"]
    assert [(each.name, each.metadata.uid, each.node_name) for each in skipped] == [
        ("ml/bad", "uid-bad", "n1"),
        ("an object with no name", "", ""),
    ]
    assert "spec.priority" in skipped[0].problem


@pytest.mark.parametrize("body", [b"", b"<html>", b"[]", b"{}", b"[" * 5000, b'{"items": [{"'])
def test_what_is_no_list_is_refused(body):
    with pytest.raises(InputError):
        decode_page(body, Pod)


@given(st.lists(st.text('[]{}"\\u,é😀', max_size=6), max_size=4), st.integers(60, 68))
def test_only_what_is_too_deep_is_cut_whatever_the_strings_hold(texts, depth):
    def nested(levels, inner):
        return [*texts, nested(levels - 1, inner), *texts] if levels else inner

    wanted = nested(depth, 1) if depth <= 64 else nested(64, None)
    assert json.loads(shallow(json.dumps(nested(depth, 1)).encode())) == wanted
