/* Runs a daemon in the fuzzer's process, connected through a socket pair. Each input gets a new
 * daemon, so that failures are reproducible and leaks are detected immediately. */
#ifndef TESTS_FUZZ_DAEMON_H
#define TESTS_FUZZ_DAEMON_H

#include <stddef.h>

/* The tenant "fuzz" has this token. */
#define FUZZ_TOKEN "0123456789abcdef0123456789abcdef"

/* Starts and returns the daemon, and connects as the relay if `remote` is set, or else as a local
 * administrator. */
struct server *daemon_start(bool remote);

/* Sends `size` bytes, and checks that every reply is well formed. Waits a few milliseconds for jobs
 * to complete, and then leaves them unfinished. */
void daemon_send(const void *bytes, size_t size);

/* Disconnects, and checks that all the client's resources have been released. */
void daemon_stop(void);

#endif
