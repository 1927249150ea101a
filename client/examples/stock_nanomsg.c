/* Runs a convolution on convd with only stock libnanomsg and the code that protobuf-c generates
 * from convd.proto. From the repository's root:
 *
 *     protoc-c --c_out=/tmp -I proto convd.proto
 *     cc -I/tmp client/examples/stock_nanomsg.c /tmp/convd.pb-c.c -lnanomsg -lprotobuf-c
 *     ./a.out ipc://$XDG_RUNTIME_DIR/convd.sock
 *     CONVD_TOKEN=... ./a.out tcp://127.0.0.1:7410 */
#include <nanomsg/nn.h>
#include <nanomsg/reqrep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "convd.pb-c.h"

#define TIMEOUT_MS 30000

/* Sends one request and returns its reply; or returns NULL, with nn_errno() set. */
static Convd__Reply *send_request(int socket, const Convd__Request *request)
{
    void *bytes = nn_allocmsg(convd__request__get_packed_size(request), 0);
    if (!bytes)
        return NULL;
    convd__request__pack(request, bytes);
    if (nn_send(socket, &bytes, NN_MSG, 0) < 0) {
        nn_freemsg(bytes);
        return NULL;
    }
    int size = nn_recv(socket, &bytes, NN_MSG, 0);
    if (size < 0)
        return NULL;
    Convd__Reply *reply = convd__reply__unpack(NULL, size, bytes);
    nn_freemsg(bytes);
    errno = EPROTO;
    return reply;
}

static Convd__Operand make_operand(float *values, size_t bytes, int64_t *shape)
{
    Convd__Operand operand = CONVD__OPERAND__INIT;
    operand.dtype = CONVD__DTYPE__DTYPE_F32;
    operand.n_shape = 4;
    operand.shape = shape;
    operand.data = (ProtobufCBinaryData){bytes, (uint8_t *)values};
    return operand;
}

static Convd__Reply *run_convolution(int socket)
{
    float image[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float filter[] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    int64_t image_shape[] = {1, 1, 4, 4}, filter_shape[] = {1, 1, 3, 3};
    Convd__Operand x = make_operand(image, sizeof image, image_shape);
    Convd__Operand w = make_operand(filter, sizeof filter, filter_shape);

    Convd__Job job = CONVD__JOB__INIT;
    job.operation = CONVD__OPERATION__OPERATION_CONV;
    job.a = &x;
    job.b = &w;

    Convd__Request request = CONVD__REQUEST__INIT;
    request.version = CONVD__CONSTANT__PROTOCOL_VERSION;
    request.token = getenv("CONVD_TOKEN");
    request.call_case = CONVD__REQUEST__CALL_RUN;
    request.run = &job;
    return send_request(socket, &request);
}

static void print_rows(const Convd__Operand *y)
{
    size_t width = y->shape[y->n_shape - 1];
    for (size_t i = 0; i < y->data.len / sizeof(float); i++) {
        float value;
        memcpy(&value, y->data.data + i * sizeof value, sizeof value);
        printf("%g%c", value, (i + 1) % width ? ' ' : '\n');
    }
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s ipc:///path | tcp://host:port\n", argv[0]);
        return EXIT_FAILURE;
    }
    /* By default nanomsg drops a reply of more than 1 MiB, and then blocks forever. */
    int max_reply_bytes = CONVD__CONSTANT__MAX_MESSAGE_BYTES, timeout_ms = TIMEOUT_MS;
    int socket = nn_socket(AF_SP, NN_REQ);
    nn_setsockopt(socket, NN_SOL_SOCKET, NN_RCVMAXSIZE, &max_reply_bytes, sizeof max_reply_bytes);
    nn_setsockopt(socket, NN_SOL_SOCKET, NN_RCVTIMEO, &timeout_ms, sizeof timeout_ms);

    Convd__Reply *reply = nn_connect(socket, argv[1]) < 0 ? NULL : run_convolution(socket);
    int status = reply && reply->error == CONVD__ERROR_CODE__ERROR_OK ? EXIT_SUCCESS : EXIT_FAILURE;
    if (status == EXIT_SUCCESS)
        print_rows(reply->results[0]->out);
    else
        fprintf(stderr, "%s: %s\n", argv[1], reply ? reply->message : nn_strerror(nn_errno()));
    convd__reply__free_unpacked(reply, NULL);
    nn_close(socket);
    return status;
}
