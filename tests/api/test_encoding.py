"""How `generate` hands its `inputs` to a program, on one that only echoes what it was given."""

import numpy as np
import pytest
import torch
from exporting import Wrap

import vkdelegate
from vkdelegate.api.encoding import padded_lengths

LONGEST = 40


class Echo(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function.__get__(self)
        self.register_buffer("heard", torch.zeros(1, dtype=torch.int64))


def encode(self, input_ids, attention_mask):
    self.heard.copy_((input_ids * attention_mask).sum(1) + 1000 * input_ids.shape[1])
    return self.heard.clone()


def encode_image(self, pixel_values):
    self.heard.copy_(pixel_values.sum((1, 2)).long())
    return self.heard.clone()


def forward(self, tokens, start):
    return self.heard + tokens[:, -1] + start


@pytest.fixture(scope="module")
def echo():
    length = {1: torch.export.Dim("length", min=1, max=LONGEST)}
    ids, mask = torch.ones(2, 1, 5, dtype=torch.int64)
    trace = torch.export.export
    methods = {
        "forward": trace(Echo(forward), (ids, torch.tensor([0])), dynamic_shapes=(length, None)),
        "logits": trace(Wrap(lambda self: self.x + 1, x=torch.zeros(3)), ()),
        "encode": trace(Echo(encode), (ids, mask.clone()), dynamic_shapes=(length, length)),
        "encode_image": trace(Echo(encode_image), (), {"pixel_values": torch.ones(1, 2, 2)}),
    }
    with vkdelegate.load(vkdelegate.export(methods)) as loaded:
        yield loaded


def heard(model, **inputs):
    return next(vkdelegate.generate(model, [0], 1, inputs=inputs))


def test_the_names_choose_the_method(echo):
    assert heard(echo, pixel_values=np.ones((1, 2, 2))) == 4
    assert heard(echo, pixel_values=torch.ones(2, 2), input_ids=None) == 4
    assert heard(echo, input_ids=[3, 4]) == heard(echo, input_ids=torch.tensor([[3, 4]])) == 16007
    assert heard(echo, input_ids=[3, 4, 5], attention_mask=[False, True, True]) == 16009


def test_tokens_are_padded_to_a_few_lengths(echo):
    found = [heard(echo, input_ids=[0] * count) // 1000 for count in (1, 16, 17, 33, LONGEST)]
    assert found == [16, 16, 32, 40, 40]
    assert padded_lengths(LONGEST) == [16, 32, 40] and padded_lengths(8) == [8]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (None, r"must hold \['input_ids', 'attention_mask'\] or \['pixel_values'\]"),
        ({"input_ids": [1], "token_type_ids": [0]}, "must hold"),
        ([1, 2], "must be a dict"),
        (np.array([[1, 2]]), "must be a dict"),
        ({"input_ids": [1] * 41}, r"1\.\.40"),
        ({"input_ids": [[1], [2]]}, "has the shape"),
        ({"input_ids": [1.5]}, "input_ids"),
        ({"input_ids": "text"}, "input_ids"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "for each of the 2"),
        ({"input_ids": [1, 2], "attention_mask": [0, 0]}, "at least one 1"),
    ],
)
def test_bad_inputs_are_refused_at_once(echo, inputs, message):
    with pytest.raises(vkdelegate.InputError, match=message):
        vkdelegate.generate(echo, [0], 1, inputs=inputs)
