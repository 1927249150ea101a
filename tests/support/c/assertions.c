#include "tests/support/c/assertions.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

static char context[4096];

static void print_context(void)
{
    if (write(STDERR_FILENO, context, strlen(context)) < 0)
        _exit(EXIT_FAILURE);
}

static void handle_fatal_signal(int signal_number)
{
    print_context();
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

/* Makes UBSan abort after a report, so that the SIGABRT handler prints the failure context. */
[[gnu::visibility("default")]] const char *__ubsan_default_options(void)
{
    return "abort_on_error=1:print_stacktrace=1";
}

[[gnu::constructor]] static void install_crash_handlers(void)
{
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_set_death_callback(print_context);
#else
    signal(SIGSEGV, handle_fatal_signal);
    signal(SIGBUS, handle_fatal_signal);
    signal(SIGFPE, handle_fatal_signal);
#endif
    signal(SIGILL, handle_fatal_signal);
    signal(SIGABRT, handle_fatal_signal);
}

void set_failure_context(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fflush(stdout);
    fputs("FAILED: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    print_context();
    _exit(EXIT_FAILURE); /* other threads may still be running */
}

void *allocate_zeroed(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        fail("cannot allocate %zu elements of %zu bytes", count, size);
    return memory;
}
