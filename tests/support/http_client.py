"""A minimal client of the Open Inference Protocol, which can also send invalid requests."""

import http.client
import json
import socket

import ml_dtypes
import numpy as np
from daemon_process import TIMEOUT_SECONDS

JSON_SIZE_HEADER = "Inference-Header-Content-Length"
DTYPES = {
    "FP32": np.float32,
    "FP16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "FP64": np.float64,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "UINT8": np.uint8,
    "BOOL": np.bool_,
}
DATATYPES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def encode_request(inputs, binary=True, **fields):
    """Returns the body and the headers of a request for `inputs`, which maps names to arrays."""
    tensors = [
        {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        | (
            {"parameters": {"binary_data_size": array.nbytes}}
            if binary
            else {"data": array.tolist() if array.ndim else [array.item()]}
        )
        for name, array in inputs.items()
    ]
    document = {"inputs": tensors, "parameters": {"binary_data_output": binary}} | fields
    text = json.dumps(document).encode()
    if not binary:
        return text, {}
    data = b"".join(array.tobytes() for array in inputs.values())
    return text + data, {JSON_SIZE_HEADER: len(text)}


def reject_constant(name):
    raise ValueError(f"{name} is not valid JSON")


class Response:
    """A response's `status`, `headers`, JSON `document`, and `outputs` by name."""

    def __init__(self, response):
        body = response.read()
        self.status, self.headers, self.outputs = response.status, response.headers, {}
        offset = int(self.headers.get(JSON_SIZE_HEADER, len(body)))
        self.document = json.loads(body[:offset].decode(), parse_constant=reject_constant)
        for tensor in self.document["outputs"] if "model_name" in self.document else ():
            dtype = DTYPES[tensor["datatype"]]
            if "data" in tensor:
                values = [float(v) if isinstance(v, str) else v for v in tensor["data"]]
                array = np.array(values, dtype)
            else:
                size = tensor["parameters"]["binary_data_size"]
                array = np.frombuffer(body[offset : offset + size], dtype)
                offset += size
            self.outputs[tensor["name"]] = array.reshape(tensor["shape"])
        assert offset == len(body)


class HttpClient:
    """One persistent connection to `daemon`, with its token unless `token` is given."""

    def __init__(self, daemon, token=..., connection=None):
        token = daemon.token if token is ... else token
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.connection = connection or http.client.HTTPConnection(
            "127.0.0.1", daemon.http_port, timeout=TIMEOUT_SECONDS
        )

    def send(self, method, path, body=None, headers=None):
        self.connection.request(method, path, body, self.headers | (headers or {}))

    def receive(self):
        return Response(self.connection.getresponse())

    def get(self, path, headers=None):
        self.send("GET", path, None, headers)
        return self.receive()

    def post(self, path, body=b"", headers=None):
        self.send("POST", path, body, headers)
        return self.receive()

    def infer(self, model_name, inputs, binary=True, **fields):
        """Runs the model, asserts that it succeeded, and returns the response."""
        request = encode_request(inputs, binary, **fields)
        response = self.post(f"/v2/models/{model_name}/infer", *request)
        assert response.status == 200, response.document
        return response

    def close(self):
        self.connection.close()


def open_socket(daemon):
    return socket.create_connection(("127.0.0.1", daemon.http_port), TIMEOUT_SECONDS)
