/* Visits the nodes of a model in dependency order, tracks its values by name, and inlines its
 * functions and the branches of If. */
#include <inttypes.h>
#include <search.h>
#include <string.h>

#include "client/onnx/operator_table.h"

/* Bounds recursion, which only functions and subgraphs cause. */
constexpr int MAX_NESTING_DEPTH = 64;

/* The namespace of the main graph, of a branch, or of one call of a function. */
struct scope {
    struct convd_importer *importer;
    struct scope *parent; /* of a branch */
    void *values;         /* a tsearch tree */
    int64_t opset;
    /* The enclosing function, if any, and the node that calls it. */
    const Onnx__Function *function;
    const Onnx__Node *call;
};

struct node_visit {
    const Onnx__Node *node;
    struct scope *scope;
    enum { NOT_VISITED, VISITING, VISITED } state;
    size_t next_input;
    struct node_visit *consumer; /* which waits for this node */
};

struct value {
    const char *name;
    int32_t node_index; /* NO_NODE for an omitted input of a function */
    struct node_visit *producer;
    const Onnx__Tensor *initializer; /* converted on first use */
    int consumer_count;
};

static void visit_node(struct node_visit *visit);

static int compare_values(const void *a, const void *b)
{
    return strcmp(((const struct value *)a)->name, ((const struct value *)b)->name);
}

static struct value *find_value(const struct scope *scope, const char *name)
{
    /* Charging for names bounds the time that repeated calls of a function can take. */
    scope->importer->remaining_bytes -= (int64_t)strlen(name);
    for (; scope; scope = scope->parent) {
        struct value **entry = tfind(&(struct value){.name = name}, &scope->values, compare_values);
        if (entry)
            return *entry;
    }
    return nullptr;
}

static void define_value(struct scope *scope, struct value definition)
{
    struct convd_importer *importer = scope->importer;
    importer->remaining_bytes -= (int64_t)strlen(definition.name);
    struct value *value = importer_allocate(importer, 1, sizeof *value);
    if (!value || !*definition.name)
        return;
    *value = definition;
    if (insert_entry(importer, &scope->values, value, compare_values) != value)
        SET_MALFORMED_ERROR(importer, "the value \"%.200s\" is defined twice", value->name);
}

/* Returns the node that computes the value `name`, after importing that if necessary. */
static int32_t resolve_value(const struct scope *scope, const char *name)
{
    struct convd_importer *importer = scope->importer;
    struct value *value = find_value(scope, name);
    if (!value)
        return SET_MALFORMED_ERROR(importer, "the value \"%.200s\" is not defined", name);
    if (value->initializer) {
        importer->node_name = make_node_name(importer, name);
        value->node_index = emit_tensor(importer, value->initializer);
        value->initializer = nullptr;
    }
    if (value->producer && value->producer->state == NOT_VISITED)
        visit_node(value->producer);
    if (value->producer && value->producer->state != VISITED)
        return SET_MALFORMED_ERROR(importer, "the value \"%.200s\" depends on itself", name);
    return value->node_index;
}

/* Resolves an output of a graph or function, which cannot be omitted. */
static int32_t resolve_output(const struct scope *scope, const char *name)
{
    int32_t index = resolve_value(scope, name);
    return index != NO_NODE
               ? index
               : SET_MALFORMED_ERROR(scope->importer, "the output \"%.200s\" is an omitted input",
                                     name);
}

static void count_consumer(const struct scope *scope, const char *name)
{
    struct value *value = find_value(scope, name);
    if (value)
        value->consumer_count++;
}

/* Imports `nodes` in their own order, as far as their dependencies allow. `graph`, which may be
 * NULL, has the outputs. */
static void import_nodes(struct scope *scope, Onnx__Node **nodes, size_t count,
                         const Onnx__Graph *graph)
{
    struct convd_importer *importer = scope->importer;
    if (++importer->nesting_depth > MAX_NESTING_DEPTH)
        importer_set_error(
            importer, CONVD_UNSUPPORTED,
            "functions and subgraphs are recursive or nested more than %d deep, at \"%s\"",
            MAX_NESTING_DEPTH, importer->node_name);
    struct node_visit *visits = importer_allocate(importer, (int64_t)count, sizeof *visits);
    for (size_t i = 0; !importer->code && i < count; i++) {
        visits[i] = (struct node_visit){.node = nodes[i], .scope = scope};
        for (size_t j = 0; !importer->code && j < nodes[i]->n_output; j++)
            define_value(scope,
                         (struct value){.name = nodes[i]->output[j], .producer = &visits[i]});
    }
    for (size_t i = 0; !importer->code && i < count; i++)
        for (size_t j = 0; j < nodes[i]->n_input; j++)
            count_consumer(scope, nodes[i]->input[j]);
    for (size_t i = 0; graph && i < graph->n_output; i++)
        count_consumer(scope, graph->output[i]->name);
    for (size_t i = 0; !importer->code && i < count; i++)
        if (visits[i].state == NOT_VISITED)
            visit_node(&visits[i]);
    importer->nesting_depth--;
}

static void define_initializers(struct scope *scope, const Onnx__Graph *graph)
{
    if (graph->n_sparse_initializer)
        importer_set_error(scope->importer, CONVD_UNSUPPORTED,
                           "convd does not support: sparse initializers");
    for (size_t i = 0; !scope->importer->code && i < graph->n_initializer; i++)
        define_value(scope, (struct value){.name = graph->initializer[i]->name,
                                           .initializer = graph->initializer[i]});
}

/* Returns the version of the default domain among the `count` `sets`, or else `default_opset`. */
static int64_t read_opset(struct convd_importer *importer, Onnx__OperatorSet **sets, size_t count,
                          int64_t default_opset)
{
    int64_t opset = default_opset;
    importer->remaining_bytes -= (int64_t)count;
    for (size_t i = 0; i < count; i++)
        if (is_default_domain(sets[i]->domain))
            opset = sets[i]->version;
    if (opset > MAX_OPSET)
        importer_set_error(importer, CONVD_UNSUPPORTED,
                           "the model has opset %" PRId64
                           ", but convd supports opsets up to %d; export it with an older one",
                           opset, MAX_OPSET);
    return opset;
}

static int compare_functions(const void *a, const void *b)
{
    const Onnx__Function *left = a, *right = b;
    int order = strcmp(left->name, right->name);
    order = order ? order : strcmp(left->domain, right->domain);
    return order ? order : strcmp(left->overload, right->overload);
}

static const Onnx__Function *find_function(struct convd_importer *importer, const Onnx__Node *node)
{
    Onnx__Function key = {
        .name = node->op_type, .domain = node->domain, .overload = node->overload};
    importer->remaining_bytes -=
        (int64_t)(strlen(key.name) + strlen(key.domain) + strlen(key.overload));
    const Onnx__Function **entry = tfind(&key, &importer->functions, compare_functions);
    return entry ? *entry : nullptr;
}

static void inline_function(struct op *op, const Onnx__Function *function)
{
    struct convd_importer *importer = op->importer;
    if (op->node->n_input > function->n_input || op->node->n_output > function->n_output ||
        function->n_attribute_proto > MAX_ATTRIBUTES) {
        op_report_invalid(op, "number of inputs, outputs or attributes");
        return;
    }
    struct scope scope = {
        .importer = importer,
        .opset = read_opset(importer, function->opset_import, function->n_opset_import, op->opset),
        .function = function,
        .call = op->node};
    for (size_t i = 0; !importer->code && i < function->n_input; i++)
        define_value(&scope, (struct value){.name = function->input[i],
                                            .node_index = op_get_input(op, (int)i)});
    import_nodes(&scope, function->node, function->n_node, nullptr);
    for (size_t i = 0; !importer->code && i < op->node->n_output; i++)
        op->outputs[i] = resolve_output(&scope, function->output[i]);
    destroy_tree(scope.values);
}

/* Imports the subgraph in `attribute` of the If `op`, and sets its `outputs`. */
static void inline_branch(struct op *op, struct scope *parent, const Onnx__Attribute *attribute,
                          int32_t *outputs)
{
    struct convd_importer *importer = op->importer;
    const char *node_name = importer->node_name;
    const Onnx__Graph *graph = attribute ? decode_subgraph(importer, attribute->g) : nullptr;
    if (!graph || graph->n_input || graph->n_output != op->node->n_output) {
        op_report_invalid(op, "branch");
        return;
    }
    struct scope scope = *parent;
    scope.parent = parent;
    scope.values = nullptr;
    define_initializers(&scope, graph);
    import_nodes(&scope, graph->node, graph->n_node, graph);
    /* An output may be a value of an enclosing graph, whose producer is then imported. */
    importer->nesting_depth++;
    for (size_t i = 0; !importer->code && i < graph->n_output; i++)
        outputs[i] = resolve_output(&scope, graph->output[i]->name);
    importer->nesting_depth--;
    destroy_tree(scope.values);
    importer->node_name = node_name;
}

static void inline_if(struct op *op, struct scope *scope)
{
    struct convd_importer *importer = op->importer;
    const Onnx__Attribute *then_branch =
                              op_find_attribute(op, "then_branch", ONNX__ATTRIBUTE__TYPE__GRAPH),
                          *else_branch =
                              op_find_attribute(op, "else_branch", ONNX__ATTRIBUTE__TYPE__GRAPH);
    op_report_unread_attributes(op);
    int32_t *else_values =
        importer_allocate(importer, (int64_t)op->node->n_output, sizeof *else_values);
    if (!else_values || !op_check_inputs(op, 1, 1))
        return;
    int32_t condition = op_get_input(op, 0);
    const uint8_t *constant = find_scalar(importer, condition, CONVD_BOOL);
    inline_branch(op, scope, constant && !*constant ? else_branch : then_branch, op->outputs);
    if (constant)
        return;
    inline_branch(op, scope, else_branch, else_values);
    for (size_t i = 0; !importer->code && i < op->node->n_output; i++)
        op->outputs[i] = EMIT_OPERATOR(importer, If, condition, op->outputs[i], else_values[i]);
}

static const Onnx__Attribute *find_attribute(Onnx__Attribute **attributes, size_t count,
                                             const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(attributes[i]->name, name) == 0)
            return attributes[i];
    return nullptr;
}

/* Replaces each attribute of `node` that refers to one of the enclosing function with that one's
 * value, or removes it if there is none. */
static void resolve_attributes(const struct scope *scope, Onnx__Node *node)
{
    struct convd_importer *importer = scope->importer;
    Onnx__Attribute **resolved =
        importer_allocate(importer, (int64_t)node->n_attribute, sizeof *resolved);
    size_t count = 0;
    for (size_t i = 0; !importer->code && i < node->n_attribute; i++) {
        Onnx__Attribute *attribute = node->attribute[i];
        const char *reference = attribute->ref_attr_name;
        importer->remaining_bytes -= (int64_t)(strlen(reference) + strlen(attribute->name));
        if (!*reference) {
            resolved[count++] = attribute;
            continue;
        }
        if (!scope->function) {
            SET_MALFORMED_ERROR(importer,
                                "node \"%s\" refers to the attribute %.200s outside a function",
                                importer->node_name, reference);
            break;
        }
        const Onnx__Attribute *value =
            find_attribute(scope->call->attribute, scope->call->n_attribute, reference);
        if (!value)
            value = find_attribute(scope->function->attribute_proto,
                                   scope->function->n_attribute_proto, reference);
        if (value && value->type == ONNX__ATTRIBUTE__TYPE__GRAPH)
            importer_set_error(
                importer, CONVD_UNSUPPORTED,
                "convd does not support: a graph as a function's attribute at \"%s\"",
                importer->node_name);
        Onnx__Attribute *copy = value ? importer_allocate(importer, 1, sizeof *copy) : nullptr;
        if (copy) {
            *copy = *value;
            copy->name = attribute->name;
            resolved[count++] = copy;
        }
    }
    node->attribute = resolved;
    node->n_attribute = count;
}

static void import_node(struct scope *scope, Onnx__Node node)
{
    struct convd_importer *importer = scope->importer;
    int32_t *inputs =
        importer_allocate(importer, (int64_t)(node.n_input + node.n_output), sizeof *inputs);
    if (!inputs)
        return;
    struct op op = {.importer = importer,
                    .node = &node,
                    .opset = scope->opset,
                    .inputs = {(int)node.n_input, inputs},
                    .outputs = inputs + node.n_input};
    for (size_t i = 0; !importer->code && i < node.n_input; i++)
        inputs[i] = *node.input[i] ? resolve_value(scope, node.input[i]) : NO_NODE;
    for (size_t i = 0; i < node.n_output; i++)
        op.outputs[i] = NO_NODE;
    const struct value *first_input = node.n_input ? find_value(scope, node.input[0]) : nullptr;
    op.is_only_consumer = first_input && first_input->consumer_count == 1;
    importer->node_name =
        make_node_name(importer, *node.name || !node.n_output ? node.name : node.output[0]);
    if (!node.n_output || node.n_attribute > MAX_ATTRIBUTES)
        op_report_invalid(&op, "number of outputs or attributes");
    resolve_attributes(scope, &node);
    if (importer->code)
        return;

    const Onnx__Function *function = find_function(importer, &node);
    if (function)
        inline_function(&op, function);
    else if (is_default_domain(node.domain) && strcmp(node.op_type, "If") == 0)
        inline_if(&op, scope);
    else
        translate_node(&op);
    for (size_t i = 0; !importer->code && i < node.n_output; i++)
        if (*node.output[i])
            find_value(scope, node.output[i])->node_index =
                op.outputs[i] == NO_NODE ? UNKNOWN_NODE : op.outputs[i];
}

/* Imports the node of `visit` after the producers of its inputs, depth first. */
static void visit_node(struct node_visit *visit)
{
    const struct convd_importer *importer = visit->scope->importer;
    while (visit && !importer->code) {
        visit->state = VISITING;
        if (visit->next_input == visit->node->n_input) {
            import_node(visit->scope, *visit->node);
            visit->state = VISITED;
            visit = visit->consumer;
            continue;
        }
        const struct value *input =
            find_value(visit->scope, visit->node->input[visit->next_input++]);
        if (input && input->producer && input->producer->state == NOT_VISITED) {
            input->producer->consumer = visit;
            visit = input->producer;
        }
    }
}

static void check_port_count(struct convd_importer *importer, size_t count, size_t min_count,
                             const char *role)
{
    if (count < min_count || count > CONVD_MAX_PORTS)
        importer_set_error(importer, CONVD_UNSUPPORTED,
                           "the model has %zu %s, but must have from %zu to %d", count, role,
                           min_count, CONVD_MAX_PORTS);
}

static void import_inputs(struct scope *scope, const Onnx__Graph *graph)
{
    size_t count = 0;
    for (size_t i = 0; !scope->importer->code && i < graph->n_input; i++) {
        /* Older exporters list the weights among the inputs. */
        const struct value *value = find_value(scope, graph->input[i]->name);
        if (value && value->initializer)
            continue;
        define_value(scope,
                     (struct value){.name = graph->input[i]->name,
                                    .node_index = emit_input(scope->importer, graph->input[i])});
        count++;
    }
    check_port_count(scope->importer, count, 0, "inputs");
}

void import_graph(struct convd_importer *importer, const Onnx__Model *model)
{
    const Onnx__Graph *graph = model->graph;
    if (!model->n_opset_import)
        SET_MALFORMED_ERROR(importer, "the model declares no opset; the file may be truncated");
    struct scope scope = {.importer = importer,
                          .opset =
                              read_opset(importer, model->opset_import, model->n_opset_import, 0)};
    for (size_t i = 0; !importer->code && i < model->n_functions; i++)
        if (insert_entry(importer, &importer->functions, model->functions[i], compare_functions) !=
            model->functions[i])
            SET_MALFORMED_ERROR(importer, "the function \"%.200s\" is defined twice",
                                model->functions[i]->name);
    define_initializers(&scope, graph);
    import_inputs(&scope, graph);
    import_nodes(&scope, graph->node, graph->n_node, graph);
    check_port_count(importer, graph->n_output, 1, "outputs");
    int32_t *outputs = importer_allocate(importer, (int64_t)graph->n_output, sizeof *outputs);
    for (size_t i = 0; !importer->code && i < graph->n_output; i++)
        outputs[i] =
            emit_output(importer, graph->output[i], resolve_output(&scope, graph->output[i]->name));
    destroy_tree(scope.values);
    if (!importer->code)
        finish_graph(importer, outputs, (int)graph->n_output);
}
