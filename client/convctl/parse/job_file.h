/* Parses job descriptors: convctl options, MIOpenDriver lines, benchdnn descriptors and JSON lines.
 */
#ifndef CLIENT_CONVCTL_PARSE_JOB_FILE_H
#define CLIENT_CONVCTL_PARSE_JOB_FILE_H

#include "client/convctl/parse/layer_spec.h"

/* benchdnn's options, which apply to all later descriptors, including those on later lines. */
struct benchdnn_options {
    enum convd_op driver; /* CONVD_CONV, CONVD_DECONV or CONVD_MATMUL */
    enum direction direction;
    bool without_bias, relu;
    enum convd_dtype dtype, out_dtype;
    enum convd_layout layout, out_layout;
    enum convd_filter_layout filter_layout;
    int64_t batch_size;
};

/* The parser's state. The caller sets `visit` and `context`, and zeroes the rest. */
struct descriptor_reader {
    /* Receives each job; `layer` is valid only during the call. Returning false aborts
     * parsing. */
    bool (*visit)(void *context, const struct layer_spec *layer);
    void *context;
    int line_number;
    struct benchdnn_options options;
};

/* Calls `reader->visit` for each job in the `size` bytes of `text`. On failure,
 * `reader->line_number` is the line of the error. */
bool descriptors_read(struct descriptor_reader *reader, const char *text, size_t size);

/* The parsers of the individual formats. */

/* Returns true if `token` is a path to MIOpenDriver. */
bool miopen_is_driver(const char *token);
/* Returns true if `token` is an MIOpenDriver command, such as "convfp16". */
bool miopen_is_command(const char *token);
/* Visits the jobs of one MIOpenDriver line, whose `count` tokens start with the command. */
bool miopen_read(struct descriptor_reader *reader, char **tokens, int count);

/* Returns true if `token` is a benchdnn option. */
bool benchdnn_is_option(const char *token);
/* Applies the options among the `count` tokens, and visits each descriptor. */
bool benchdnn_read(struct descriptor_reader *reader, char **tokens, int count);
/* Parses a descriptor such as "mb1ic64ih56oc64kh3ph1" into `layer`, whose operator must be
 * set. */
bool benchdnn_parse_shapes(const char *descriptor, struct layer_spec *layer);

/* Visits the job that the JSON object in `line` describes. */
bool json_line_read(struct descriptor_reader *reader, const char *line);

#endif
