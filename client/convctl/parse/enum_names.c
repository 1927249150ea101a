#include "client/convctl/parse/enum_names.h"

#include <assert.h>
#include <string.h>

#include "engine/shape/tensor_desc.h"
#include "proto/convd.pb-c.h"

constexpr int MAX_NAMES = 32;
constexpr int MAX_NAME_SIZE = 48;
constexpr int EXCLUDE_NONE = -1;

struct name_table {
    struct named_value entries[MAX_NAMES + 1];
    char texts[MAX_NAMES][MAX_NAME_SIZE];
    int entry_count;
};

static void add_name(struct name_table *table, const char *name, int value)
{
    assert(table->entry_count < MAX_NAMES);
    char *text = table->texts[table->entry_count];
    for (int i = 0; name[i] && i < MAX_NAME_SIZE - 1; i++)
        text[i] = normalize_name_character(name[i]);
    table->entries[table->entry_count++] = (struct named_value){text, value};
}

/* Adds every enumerator of `descriptor` but `excluded_value`, without the `prefix` of its name. */
static void add_enumerators(struct name_table *table, const ProtobufCEnumDescriptor *descriptor,
                            const char *prefix, int excluded_value)
{
    for (unsigned i = 0; i < descriptor->n_values; i++) {
        const ProtobufCEnumValue *enumerator = &descriptor->values[i];
        if (enumerator->value != excluded_value)
            add_name(table, enumerator->name + strlen(prefix), enumerator->value);
    }
}

const struct named_value *get_operation_names(void)
{
    static struct name_table table;
    if (!table.entry_count)
        add_enumerators(&table, &convd__operation__descriptor, "OPERATION_",
                        CONVD__OPERATION__OPERATION_GRAPH);
    return table.entries;
}

const struct named_value *get_dtype_names(void)
{
    static struct name_table table;
    if (!table.entry_count) {
        for (int dtype = DTYPE_NONE + 1; dtype < DTYPE_COUNT; dtype++)
            add_name(&table, dtype_get_name(dtype), dtype);
        add_enumerators(&table, &convd__dtype__descriptor, "DTYPE_", CONVD_NONE);
    }
    return table.entries;
}

const struct named_value *get_layout_names(void)
{
    static struct name_table table;
    if (!table.entry_count)
        add_enumerators(&table, &convd__layout__descriptor, "LAYOUT_", CONVD_LAYOUT_DEFAULT);
    return table.entries;
}

const struct named_value *get_filter_layout_names(void)
{
    static struct name_table table;
    if (!table.entry_count)
        add_enumerators(&table, &convd__filter_layout__descriptor, "FILTER_LAYOUT_", EXCLUDE_NONE);
    return table.entries;
}

const struct named_value *get_activation_names(void)
{
    static struct name_table table;
    if (!table.entry_count)
        add_enumerators(&table, &convd__activation_kind__descriptor, "ACTIVATION_", EXCLUDE_NONE);
    return table.entries;
}
