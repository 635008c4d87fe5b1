from tests.support.models import model, normal

TABLE, ALPHA = normal(1000, 4), normal(2)
LOOKUP = model("(int64[n,m] ids) => (vectors) { vectors = Gather(table, ids) }", table=TABLE)
SNAKE = model("(float[n,2,3] x) => (y) { h = Neg(x) y = my.Snake(h, alpha) }", alpha=ALPHA)
SNAKE.opset_import.add(domain="my", version=1)
CENTERED = model("(float[n,4] x) => (y) { m = ReduceMean(x, first) y = Sub(x, m) }", first=[0])
