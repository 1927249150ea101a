/* The stateless child process that serves TCP: it forwards each message to the daemon, and each
 * reply back. It isolates libnanomsg, which hostile traffic can make leak, spin or abort. */
#ifndef SERVER_TRANSPORT_RELAY_H
#define SERVER_TRANSPORT_RELAY_H

#include "proto/frame.h"

/* The relay runs as `convd RELAY_FLAG MEMORY CONNECTIONS URL...`, with the daemon's socket as
 * RELAY_DESCRIPTOR. It sends its greeting there once it listens, and exits when that socket
 * closes. */
#define RELAY_FLAG "--relay"
static constexpr int RELAY_DESCRIPTOR = 3;
static constexpr int RELAY_SOCKET_BUFFER_BYTES = 4 << 20;

/* The relay sends a heartbeat at this interval, provided that the daemon has echoed the previous
 * one. Heartbeats share the queues of requests and replies, so they stop if either queue does. */
static constexpr int RELAY_HEARTBEAT_INTERVAL_MS = 1000;

/* A route from the network starts with its connection's ID, so no remote peer can send this. */
static inline bool is_relay_heartbeat(const struct frame *frame)
{
    return frame->route.size == ROUTE_WORD_BYTES && frame->message_size == 0;
}

/* Runs the relay with the `count` arguments that follow RELAY_FLAG. Returns its exit status. */
int relay_main(int count, char **arguments);

#endif
