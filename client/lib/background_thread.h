/* A client's background thread. It collects the results of submitted jobs, renews a remote lease
 * and releases large idle memory, and exits when there is no such work. */
#ifndef CLIENT_LIB_BACKGROUND_THREAD_H
#define CLIENT_LIB_BACKGROUND_THREAD_H

/* Runs the thread for `argument`, a convd_client. client_wake_background_thread starts it. */
void *background_thread_run(void *argument);

#endif
