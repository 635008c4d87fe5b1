"""The least work that a model needs, for the time that no engine could beat."""

from glassrt.compiler.frontend.importer import import_model
from glassrt.compiler.frontend.model_file import read_model
from glassrt.compiler.passes.attention import recover_attention
from glassrt.ir.ops.attention import Attention
from glassrt.ir.ops.indexing import Gather
from glassrt.ir.ops.linear import Contraction
from glassrt.plan.options import BuildOptions


def least_work(proto, shapes):
    """Tensor-core operations, and FP16 bytes if inputs, outputs and weights each move once."""
    model = import_model(read_model(proto), BuildOptions.parse(shapes=shapes))
    graph = recover_attention(model.graph)
    operations = 0
    elements = sum(value.size for value in graph.inputs + graph.outputs)
    for node in graph.nodes:
        if isinstance(node.op, Contraction):
            p = node.op.product(*node.inputs)
            operations += 2 * p.multiply_adds
        elif isinstance(node.op, Attention):
            q, k = node.inputs[:2]
            operations += 2 * k.shape[-2] * (q.size + node.output.size)
        elif node.output.array is not None:
            readers = graph.users[node.output]
            looked_up = all(isinstance(reader.op, Gather) for reader in readers)
            elements += min([node.output.size, *(r.output.size for r in readers if looked_up)])
    return {"operations": operations, "bytes": 2 * elements}
