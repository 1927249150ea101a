/* Holds convctl's last error message. A function that fails stores a message and returns false. */
#ifndef CLIENT_CONVCTL_ERROR_H
#define CLIENT_CONVCTL_ERROR_H

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

/* Stores the formatted message. Returns false, so that a caller can return the call. */
[[gnu::format(printf, 1, 2)]] bool set_error(const char *format, ...);
/* Prepends context, such as a file and line, to the stored message. Returns false. */
[[gnu::format(printf, 1, 2)]] bool prefix_error(const char *format, ...);

/* Returns true if `code`, from a libconvd call, is CONVD_OK; otherwise stores the call's message.
 */
[[nodiscard]] bool check_status(int code);

const char *get_error_message(void);

#endif
