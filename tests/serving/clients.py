"""tritonclient, with the same few calls for both protocols."""

import queue

import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.serving.live.harness import PATIENCE

__all__ = ["PROTOCOLS", "Client", "InferenceServerException"]
PROTOCOLS = ["http", "grpc"]


class Client:
    def __init__(self, server, protocol):
        self._module = getattr(tritonclient, protocol)
        if protocol == "grpc":
            self._client = self._module.InferenceServerClient(server.report["grpc"])
        else:
            self._client = self._module.InferenceServerClient(
                server.address, connection_timeout=PATIENCE, network_timeout=PATIENCE
            )

    def __getattr__(self, name):
        return getattr(self._client, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._client.close()

    def inputs(self, feed, *binary):
        inputs = []
        for name, x in feed.items():
            inputs.append(self._module.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)))
            inputs[-1].set_data_from_numpy(x, *binary)
        return inputs

    def run(self, model, feed, binary=True, **options):
        if binary:
            return _arrays(self.infer(model, self.inputs(feed), **options))
        names = [output["name"] for output in self.get_model_metadata(model)["outputs"]]
        outputs = [self._module.InferRequestedOutput(name, binary_data=False) for name in names]
        return _arrays(self.infer(model, self.inputs(feed, False), outputs=outputs, **options))

    def stream(self, model, requests):
        """Sends all before it reads any. An error is given as its message."""
        answers = queue.Queue()
        self.start_stream(
            lambda result, error: answers.put(str(error) if error else _arrays(result))
        )
        for feed, options in requests:
            self.async_stream_infer(model, self.inputs(feed), **options)
        try:
            return [answers.get(timeout=PATIENCE) for _ in requests]
        finally:
            self.stop_stream()


def _arrays(result):
    response = result.get_response()
    if isinstance(response, dict):
        return {x["name"]: result.as_numpy(x["name"]) for x in response["outputs"]}
    return {x.name: result.as_numpy(x.name) for x in response.outputs}
