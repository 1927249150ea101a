/* Control flow. common/operators.h describes the columns. */
#ifndef COMMON_OPERATORS_CONTROL_FLOW_H
#define COMMON_OPERATORS_CONTROL_FLOW_H

/* If takes a condition and the value of each branch. Nodes that come after the condition and that
 * only one branch needs are evaluated only if it is chosen. */
#define CONTROL_FLOW_OPERATORS(X) X(If, if, 3, 3, 0b1, "1", "")

#endif
