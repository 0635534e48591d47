"""Export must hand these over as they are, which the operators' own tests do not show."""

import torch
import torch.nn.functional as F
from exporting import Wrap, assert_matches, export
from torch import special
from torch.export import Dim


def rare(self, x):
    whole = (x * 5).long()
    return (
        torch.addbmm(x[0], x, x),
        x.dist(x.mT, 3),
        *x.frexp(),
        x.ldexp(whole).nextafter(x).view(torch.int32),
        whole.mode(1),
        x.histc(7),
        torch.as_strided_scatter(x, x[1, 0], (3,), (2,), 1),
        special.i1(x) + special.erfcx(x) + special.ndtri(x) + x.polygamma(2),
        special.log_ndtr(x * -90),
        F.conv1d(whole, self.filters, padding=1),
    )


def test_they_are_one_delegate_at_any_size():
    model = Wrap(rare, filters=torch.randint(9, (2, 3, 2)))
    calls = [(torch.rand(count, 3, 3),) for count in (2, 5)]
    exported = export(model, *calls[0], dynamic_shapes=(({0: Dim("batch", min=2, max=9)},),))
    assert exported.graph
    assert_matches(exported, model, calls[1])
