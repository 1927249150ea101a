/* Reads INI files: the daemon's configuration and convctl's model list. */
#ifndef COMMON_INI_READER_H
#define COMMON_INI_READER_H

#include <sys/types.h>

/* Upper bound on the size of a name or a value, including the terminator. */
#define INI_TEXT_SIZE 200

struct ini_file {
    /* A callback returns false to stop reading, and records its own error. `on_section` runs for
     * each section header, including that of an empty or repeated section. */
    bool (*on_section)(void *context);
    bool (*on_setting)(void *context, const char *section, const char *name, const char *value);
    void *context;

    int line_number; /* of the current line, or of the error; 0 for an I/O error */
    char error[80];  /* empty unless there is an I/O or syntax error */
    mode_t mode;     /* of the file that was read */
};

/* Calls the callbacks for the file at `path`, and returns false on the first error. Ignores a
 * byte-order mark, indentation and comments. A comment starts with # or ; at the start of a line or
 * after white space. */
bool ini_file_read(struct ini_file *file, const char *path);

#endif
