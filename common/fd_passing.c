#include "common/fd_passing.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

ssize_t descriptor_send(int socket, const void *bytes, size_t size, int descriptor)
{
    if (descriptor < 0)
        return TEMP_FAILURE_RETRY(send(socket, bytes, size, MSG_NOSIGNAL));

    union control control = {.bytes = {0}};
    control.header.cmsg_len = CMSG_LEN(sizeof descriptor);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    struct iovec segment = {.iov_base = (void *)bytes, .iov_len = size};
    struct msghdr message = {.msg_iov = &segment,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL));
}

ssize_t descriptor_receive(int socket, void *bytes, size_t size, struct descriptors *descriptors)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_LEN(sizeof descriptors->fds)];
    } control;
    struct iovec segment = {.iov_base = bytes, .iov_len = size};
    struct msghdr message = {.msg_iov = &segment,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control.bytes};
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));

    descriptors->count = 0;
    const struct cmsghdr *header = received >= 0 ? CMSG_FIRSTHDR(&message) : nullptr;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        descriptors->count = (int)((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
        memcpy(descriptors->fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
    }
    return received;
}
