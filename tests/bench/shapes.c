#include "tests/bench/shapes.h"

#include <cjson/cJSON.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/c/assertions.h"

static int find_name_index(const char *name, const char *const *names, int count)
{
    for (int i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return i;
    fail("\"%s\" is not a known operation, type or layout", name);
}

enum layout parse_layout(const char *name)
{
    return strcmp(name, "best") == 0 ? LAYOUT_ANY
                                     : find_name_index(name, layout_names, LAYOUT_COUNT);
}

static const char *get_string_field(const cJSON *job, const char *key, const char *default_value)
{
    const char *text = cJSON_GetStringValue(cJSON_GetObjectItem(job, key));
    return text ? text : default_value;
}

static int read_integers(const cJSON *list, int64_t *values, int capacity)
{
    int count = 0;
    if (list && !cJSON_IsArray(list))
        fail("sizes, strides, dilations and pairs of paddings must be lists");
    for (const cJSON *item = list ? list->child : nullptr; item; item = item->next) {
        if (!cJSON_IsNumber(item) || count == capacity)
            fail("expected a list of at most %d numbers", capacity);
        values[count++] = item->valueint;
    }
    return count;
}

static void read_geometry(const cJSON *job, struct layer_spec *layer)
{
    const cJSON *groups = cJSON_GetObjectItem(job, "groups");
    const cJSON *padding = cJSON_GetObjectItem(job, "padding");
    layer->groups = groups ? groups->valueint : 1;
    read_integers(cJSON_GetObjectItem(job, "stride"), layer->stride, SPATIAL_RANK);
    read_integers(cJSON_GetObjectItem(job, "dilation"), layer->dilation, SPATIAL_RANK);
    read_integers(cJSON_GetObjectItem(job, "output_padding"), layer->output_padding, SPATIAL_RANK);
    if (padding && !cJSON_IsArray(padding))
        fail("padding must be a list of [before, after] pairs");
    for (int axis = 0; axis < SPATIAL_RANK; axis++) {
        int64_t pair[2] = {};
        read_integers(cJSON_GetArrayItem(padding, axis), pair, 2);
        layer->pad_before[axis] = pair[0];
        layer->pad_after[axis] = pair[1];
        if (layer->stride[axis] < 1 || layer->groups < 1)
            fail("invalid stride %" PRId64 " or groups %" PRId64 ": both must be at least 1",
                 layer->stride[axis], layer->groups);
    }
}

struct shape_line shape_line_parse(const char *json)
{
    cJSON *job = cJSON_Parse(json);
    if (!cJSON_IsObject(job))
        fail("not a JSON object: %s", json);
    struct shape_line line = {
        .layer = layer_make_default(find_name_index(get_string_field(job, "op", "conv"),
                                                    operation_names, OPERATION_COUNT))};
    snprintf(line.class_name, sizeof line.class_name, "%s",
             get_string_field(job, "class", "other"));

    struct layer_spec *layer = &line.layer;
    bool matmul = layer->operation == OPERATION_MATMUL;
    layer->x.rank = read_integers(cJSON_GetObjectItem(job, "x"), layer->x.size, 2 + SPATIAL_RANK);
    layer->w.rank = read_integers(cJSON_GetObjectItem(job, "w"), layer->w.size, 2 + SPATIAL_RANK);
    if (layer->x.rank < (matmul ? 2 : 3) || (matmul && layer->w.rank < 2))
        fail("invalid ranks %d of x and %d of w: a matmul needs at least 2 each, and other "
             "operations at least 3 for x: %s",
             layer->x.rank, layer->w.rank, json);
    read_geometry(job, layer);
    layer->dtype = find_name_index(get_string_field(job, "dtype", "f32"), dtype_names, DTYPE_COUNT);
    const char *default_out_dtype =
        dtype_names[layer->dtype == DTYPE_I8 ? DTYPE_I32 : layer->dtype];
    layer->out_dtype = find_name_index(get_string_field(job, "out_dtype", default_out_dtype),
                                       dtype_names, DTYPE_COUNT);
    layer->layout = parse_layout(get_string_field(job, "layout", "best"));
    layer->resident = layer_get_role(layer, SLOT_B) == ROLE_W && !(matmul && layer->w.rank > 2) &&
                      !cJSON_IsFalse(cJSON_GetObjectItem(job, "resident"));
    const cJSON *cold = cJSON_GetObjectItem(job, "cold_mib");
    line.cold_mib = cold ? cold->valueint : 0;
    cJSON_Delete(job);
    return line;
}
