#include "client/lib/transport/openssl_loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/base/error.h"

#define LIBRARY "libssl.so." OPENSSL_MSTR(OPENSSL_SHLIB_VERSION)
#define UNLOCKED_RWLOCK ((pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP)

struct openssl_functions openssl;

static pthread_rwlock_t usage_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
/* Empty while OpenSSL can be used. */
static char unavailable_reason[256];

/* OpenSSL frees its state at exit, while a client's background thread may still run. */
static void disable_openssl(void)
{
    pthread_rwlock_wrlock(&usage_lock);
    (void)snprintf(unavailable_reason, sizeof unavailable_reason, "this process is exiting");
    pthread_rwlock_unlock(&usage_lock);
}

static void load_openssl(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
#define LOAD_SYMBOL(name) &&(openssl.name = (typeof(openssl.name))dlsym(library, #name))
    if (!(library OPENSSL_FUNCTIONS(LOAD_SYMBOL)))
        (void)snprintf(unavailable_reason, sizeof unavailable_reason, "%s", dlerror());
    /* Call atexit after initialization, so that this handler runs before OpenSSL's. */
    else if (!openssl.OPENSSL_init_ssl(0, nullptr) || atexit(disable_openssl))
        (void)snprintf(unavailable_reason, sizeof unavailable_reason, "initialization failed");
}

int openssl_enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_rwlock_rdlock(&usage_lock);
    pthread_once(&once, load_openssl);
    if (*unavailable_reason) {
        pthread_rwlock_unlock(&usage_lock);
        return set_last_error(CONVD_UNSUPPORTED, "tls+tcp:// needs OpenSSL: %s",
                              unavailable_reason);
    }
    openssl.ERR_clear_error();
    return CONVD_OK;
}

/* Clears the thread's error queue, which the application's use of OpenSSL shares. */
void openssl_leave(void)
{
    int saved_errno = errno;
    openssl.ERR_clear_error();
    pthread_rwlock_unlock(&usage_lock);
    errno = saved_errno;
}

void openssl_before_fork(void)
{
    pthread_rwlock_wrlock(&usage_lock);
}

void openssl_after_fork(bool in_child)
{
    if (in_child)
        usage_lock = UNLOCKED_RWLOCK;
    else
        pthread_rwlock_unlock(&usage_lock);
}

const char *openssl_get_error_reason(void)
{
    unsigned long error = openssl.ERR_peek_error();
    const char *reason = ERR_SYSTEM_ERROR(error) ? strerror(ERR_GET_REASON(error))
                                                 : openssl.ERR_reason_error_string(error);
    return reason ? reason : "no reason given";
}
