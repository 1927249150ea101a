/* A [model NAME] section, of the daemon's configuration or of convctl's model list. */
#ifndef COMMON_MODEL_CONFIG_H
#define COMMON_MODEL_CONFIG_H

#include "common/error.h"
#include "common/ini_reader.h"

#define MODEL_SECTION_PREFIX "model "
constexpr int MAX_CONFIGURED_MODELS = 1024;
constexpr int MAX_WARM_UP_RUNS = 16;

/* The fields are named as in the file. */
struct model_config {
    char name[INI_TEXT_SIZE], file[INI_TEXT_SIZE], tenant[INI_TEXT_SIZE], precision[INI_TEXT_SIZE];
    bool shared, is_shared_set;
    int warm_up_count;
    char warm_up[MAX_WARM_UP_RUNS][INI_TEXT_SIZE];
    int line_number;
};

/* Applies the setting `key` of `section` to `model`, which starts zeroed. */
[[nodiscard, gnu::nonnull]] enum convd_error model_config_set(struct model_config *model,
                                                              const char *section, const char *key,
                                                              const char *value,
                                                              struct error *error);

/* Returns the element of `models` before `model` that has its name and tenant, or NULL. */
const struct model_config *model_config_find_duplicate(const struct model_config *models,
                                                       const struct model_config *model);

/* Returns whether `precision` is one of PRECISION_NAMES. */
bool is_valid_precision(const char *precision);
#define PRECISION_NAMES "tf32, f16 or bf16"

#endif
