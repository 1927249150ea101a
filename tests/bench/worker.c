#include "tests/bench/worker.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/shapes.h"
#include "tests/support/c/arguments.h"
#include "tests/support/c/assertions.h"

void worker_serve(const struct worker *worker)
{
    char line[1024];
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin)) {
        const char *argument = line + strcspn(line, " ");
        if (strncmp(line, "time ", 5) == 0) {
            printf("%.0f\n", worker->time_ns(parse_double_argument("seconds", argument)));
        } else {
            set_failure_context("%s", line);
            struct shape_line shape = shape_line_parse(argument);
            worker->prepare(&shape.layer, shape.cold_mib);
        }
    }
}
