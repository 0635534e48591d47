import torch
from exporting import Wrap, assert_matches, export


def test_a_copy_into_a_buffer_broadcasts_and_converts():
    def update(self, x):
        before = self.total + self.rows + self.whole + self.row
        self.total.copy_(x.sum())
        self.rows.copy_(x[None])
        self.whole.copy_(x * 3)
        self.row.copy_(x.half())
        return before, self.whole * 2

    buffers = {"total": torch.zeros(1), "rows": torch.zeros(2, 3), "row": torch.zeros(3)}
    model = Wrap(update, whole=torch.zeros(3, dtype=torch.int64), **buffers)
    exported = export(model, torch.randn(3))
    assert exported.graph
    assert_matches(exported, model, *[(torch.randn(3),) for _ in range(3)])
