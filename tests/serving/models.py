from tests.support import model, normal

TABLE = normal(1000, 4)
LOOKUP = model("(int64[n,m] ids) => (vectors) { vectors = Gather(table, ids) }", table=TABLE)
CENTERED = model("(float[n,4] x) => (y) { m = ReduceMean(x, first) y = Sub(x, m) }", first=[0])
