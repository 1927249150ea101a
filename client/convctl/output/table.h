/* Prints JSON values verbatim or as tables. A table formats a number as a size if its key ends in
 * "bytes" or "memory". */
#ifndef CLIENT_CONVCTL_OUTPUT_TABLE_H
#define CLIENT_CONVCTL_OUTPUT_TABLE_H

#include <cjson/cJSON.h>
#include <stdio.h>

/* Prints `value` as one line on standard output. Reports NULL as an allocation failure. */
bool print_json(const cJSON *value);

/* Returns true if `member` is a table: an array of objects. */
bool is_table(const cJSON *member);
/* Prints `rows`, if it is a table. The columns are the first row's members, except nested tables.
 */
void print_table(FILE *stream, const cJSON *rows, const char *indent);

/* Prints member `column` of `row`, padded to `width`, unless `stream` is NULL. Returns the unpadded
 * length. */
int print_cell(FILE *stream, const cJSON *row, const char *column, int width);

#endif
