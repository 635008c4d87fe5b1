import numpy as np

from tests.support.models import model, normal

TABLE, ALPHA = normal(1000, 4), normal(2)
LOOKUP = model("(int64[n,m] ids) => (vectors) { vectors = Gather(table, ids) }", table=TABLE)
SNAKE = model("(float[n,2,3] x) => (y) { h = Neg(x) y = my.Snake(h, alpha) }", alpha=ALPHA)
SNAKE.opset_import.add(domain="my", version=1)
CENTERED = model("(float[n,4] x) => (y) { m = ReduceMean(x, first) y = Sub(x, m) }", first=[0])
# Its state is every x so far, and it gives their sum. `index` picks from a table, so it can fail.
RUNNING_SUM = model(
    """(float[1,past] past_0, float[1,n] x, int64[1] index) => (total, present_0) {
        zero = Gather(zeros, index)  new = Add(x, zero)
        present_0 = Concat<axis=1>(past_0, new)  total = ReduceSum(present_0) }""",
    zeros=np.zeros(3, np.float32),
)
