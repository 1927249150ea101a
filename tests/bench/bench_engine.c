/* Times the engine alone on the lines of a shapes file. */
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/device_registry.h"
#include "tests/bench/engine_run.h"
#include "tests/bench/measure.h"
#include "tests/bench/scaling.h"
#include "tests/bench/shapes.h"
#include "tests/support/c/arguments.h"
#include "tests/support/c/assertions.h"

static const char usage[] =
    "usage: bench_engine [OPTION]... [SHAPES.jsonl]    (default tests/shapes.jsonl; - for stdin)\n"
    "  --class A,B      only these classes\n"
    "  --line N[-M]     only these lines\n"
    "  --layout NAME    nhwc (default), nchw, nchw4, or best\n"
    "  --plan TREE      force a plan, such as repeat(gemm)\n"
    "  --all-plans[=F]  time every plan estimated at up to F times the cheapest (5)\n"
    "  --not-resident   pack the weights in every run\n"
    "  --cold[=MIB]     cycle through MIB MiB of operands and weights (96)\n"
    "  --scaling        time each plan on ten times the input too; fails if that costs far more\n"
    "  --direct         no Winograd or FFT\n"
    "  --device NAME  --isa NAME  --threads N\n"
    "  --seconds S      time each plan for S seconds (0.03)\n"
    "Peak counts the direct algorithm's multiply-adds, so Winograd and int8 can exceed 100%.\n";

static struct {
    const char *path, *classes, *device;
    int first_line, last_line, cold_mib;
    enum layout layout;
    struct device_options device_options;
    struct plan_options plan_options;
    double seconds, all_plans_factor;
    bool not_resident, scaling;
} settings = {.path = "tests/shapes.jsonl",
              .device = "cpu",
              .last_line = INT32_MAX,
              .layout = LAYOUT_NHWC,
              .seconds = 0.03};

static struct device *device;
static double peak;
static int mismatch_count;

/* Ratios of the time of the planner's choice to that of the fastest plan. */
static struct {
    double log_sum, worst;
    int worst_line, over_threshold_count;
} slowdowns;

static void format_job_name(const struct layer_spec *layer, char *text, size_t size)
{
    FILE *out = fmemopen(text, size, "w");
    REQUIRE(out);
    for (int axis = 0; axis < layer->x.rank; axis++)
        fprintf(out, "%s%" PRId64, axis ? "x" : "", layer->x.size[axis]);
    for (int axis = 0; axis < layer->w.rank; axis++)
        fprintf(out, "%s%" PRId64, axis ? "x" : " * ", layer->w.size[axis]);
    if (layer->stride[0] * layer->stride[1] > 1)
        fprintf(out, " s%" PRId64, max64(layer->stride[0], layer->stride[1]));
    if (layer->dilation[0] > 1)
        fprintf(out, " d%" PRId64, layer->dilation[0]);
    if (layer->dtype != DTYPE_F32)
        fprintf(out, " %s", dtype_names[layer->dtype]);
    if (layer_is_convolution(layer))
        fprintf(out, " %s", layout_names[layer->layout]);
    fclose(out);
}

static double report_plan(const char *label, struct engine_run *run)
{
    double ns = engine_run_time_ns(run, settings.seconds);
    printf("%-66s %9.1f %9.1f %5.0f%%  %s\n", label, plan_get_cost_ns(run->plan) / 1e3, ns / 1e3,
           100 * layer_count_multiply_adds(&run->test_case.layer) / ns / peak, run->plan->name);
    if (run->mismatch) {
        printf("WRONG: %s\n", run->mismatch);
        mismatch_count++;
    }
    if (settings.scaling)
        scaling_measure(run, device, ns, settings.seconds);
    fflush(stdout);
    return ns;
}

/* Times and prints the plans that the planner did not choose. Returns the minimum time in
 * nanoseconds. */
static double report_other_plans(struct engine_run *run)
{
    struct plan_list list = test_case_list_plans(&run->test_case, device, &settings.plan_options);
    struct plan *chosen = plan_retain(run->plan);
    double fastest = INFINITY;
    for (int i = 0; i < list.count; i++) {
        if (strcmp(list.plan[i]->name, chosen->name) != 0 &&
            plan_get_cost_ns(list.plan[i]) <=
                settings.all_plans_factor * plan_get_cost_ns(chosen)) {
            engine_run_set_plan(run, list.plan[i]);
            fastest = fmin(fastest, report_plan("", run));
        }
    }
    plan_list_release(&list);
    plan_release(chosen);
    return fastest;
}

static void record_slowdown(int line, double slowdown)
{
    slowdowns.log_sum += log(slowdown);
    slowdowns.over_threshold_count += slowdown > 1.1;
    if (slowdown > slowdowns.worst) {
        slowdowns.worst = slowdown;
        slowdowns.worst_line = line;
    }
    if (slowdown > 1.1)
        printf("%20s the planner's choice takes %.2f times as long as the fastest\n", "", slowdown);
}

static bool is_listed(const char *name, const char *list)
{
    for (const char *match = list; (match = strstr(match, name)); match++)
        if ((match == list || match[-1] == ',') && strchr(",", match[strlen(name)]))
            return true;
    return false;
}

/* Parses `text`, which is "N" or "N-M", into `settings`. */
static void parse_line_range(const char *text)
{
    char first[32];
    const char *dash = strchr(text, '-');
    snprintf(first, sizeof first, "%.*s", (int)strcspn(text, "-"), text);
    settings.first_line = parse_int_argument("--line", first);
    settings.last_line = dash ? parse_int_argument("--line", dash + 1) : settings.first_line;
}

static void parse_arguments(int argc, char **argv)
{
    static const struct option options[] = {{"class", required_argument, nullptr, 'c'},
                                            {"line", required_argument, nullptr, 'n'},
                                            {"layout", required_argument, nullptr, 'l'},
                                            {"plan", required_argument, nullptr, 'p'},
                                            {"all-plans", optional_argument, nullptr, 'a'},
                                            {"not-resident", no_argument, nullptr, 'r'},
                                            {"direct", no_argument, nullptr, 'D'},
                                            {"device", required_argument, nullptr, 'd'},
                                            {"isa", required_argument, nullptr, 'i'},
                                            {"threads", required_argument, nullptr, 't'},
                                            {"seconds", required_argument, nullptr, 's'},
                                            {"cold", optional_argument, nullptr, 'C'},
                                            {"scaling", no_argument, nullptr, 'S'},
                                            {}};
    for (int option; (option = getopt_long(argc, argv, "", options, nullptr)) != -1;) {
        const char *value = optarg ? optarg : "";
        switch (option) {
        case 'c':
            settings.classes = value;
            break;
        case 'n':
            parse_line_range(value);
            break;
        case 'l':
            settings.layout = parse_layout(value);
            break;
        case 'p':
            snprintf(settings.plan_options.forced, PLAN_NAME_SIZE, "%s", value);
            break;
        case 'a':
            settings.all_plans_factor = *value ? parse_double_argument("--all-plans", value) : 5;
            break;
        case 'r':
            settings.not_resident = true;
            break;
        case 'C':
            settings.cold_mib = *value ? parse_int_argument("--cold", value) : DEFAULT_COLD_MIB;
            break;
        case 'S':
            settings.scaling = true;
            break;
        case 'D':
            settings.plan_options.direct = true;
            break;
        case 'd':
            settings.device = value;
            break;
        case 'i':
            settings.device_options.isa = value;
            break;
        case 't':
            settings.device_options.threads = parse_int_argument("--threads", value);
            break;
        case 's':
            settings.seconds = parse_double_argument("--seconds", value);
            break;
        default:
            fputs(usage, stderr);
            exit(2);
        }
    }
    if (optind < argc)
        settings.path = argv[optind];
}

int main(int argc, char **argv)
{
    parse_arguments(argc, argv);
    FILE *file = strcmp(settings.path, "-") == 0 ? stdin : fopen(settings.path, "r");
    if (!file)
        fail("cannot read %s: %m", settings.path);
    struct error error;
    REQUIRE_OK(device_open(settings.device, &settings.device_options, &device, &error), error);
    peak = measure_peak_multiply_adds_per_ns(device->model, device->worker_count);
    printf("%s; peak %.0f GFLOP/s\n%-66s %9s %9s %6s  %s\n", device->model, 2 * peak,
           "line, class and job", "model us", "us", "peak", "plan");

    char text[1024], job[96], label[200];
    double log_time_sum = 0;
    int timed_count = 0;
    for (int line_number = 1; fgets(text, sizeof text, file); line_number++) {
        if (line_number < settings.first_line || line_number > settings.last_line ||
            !text[strspn(text, " \t\r\n")])
            continue;
        struct shape_line line = shape_line_parse(text);
        if (settings.classes && !is_listed(line.class_name, settings.classes))
            continue;
        set_failure_context("line %d: %s", line_number, text);
        if (line.layer.layout == LAYOUT_ANY)
            line.layer.layout = settings.layout;
        line.layer.resident &= !settings.not_resident;

        struct engine_run run;
        bool planned = engine_run_create_fastest(&run, &line.layer, device, &settings.plan_options);
        format_job_name(planned ? &run.test_case.layer : &line.layer, job, sizeof job);
        snprintf(label, sizeof label, "%3d %-15s %s", line_number, line.class_name, job);
        if (!planned) {
            printf("%-66s no such plan\n", label);
            continue;
        }
        engine_run_create_copies(&run, settings.cold_mib, device);
        double ns = report_plan(label, &run);
        if (settings.all_plans_factor > 0)
            record_slowdown(line_number, ns / fmin(ns, report_other_plans(&run)));
        log_time_sum += log(ns);
        timed_count++;
        engine_run_destroy(&run);
    }
    if (!timed_count)
        fail("no line was timed");
    printf("geometric mean: %.1f us\n", exp(log_time_sum / timed_count) / 1e3);
    if (settings.all_plans_factor > 0)
        printf("the planner's choice takes %.3f times as long as the fastest plan on average; "
               "over 1.1 on %d of %d lines, and at worst %.2f, on line %d\n",
               exp(slowdowns.log_sum / timed_count), slowdowns.over_threshold_count, timed_count,
               slowdowns.worst, slowdowns.worst_line);
    bool is_superlinear = settings.scaling && !scaling_summarise();
    fclose(file);
    device_close(device);
    return mismatch_count || is_superlinear ? EXIT_FAILURE : EXIT_SUCCESS;
}
