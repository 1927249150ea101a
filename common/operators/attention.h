/* Attention and position embeddings. common/operators.h describes the columns. */
#ifndef COMMON_OPERATORS_ATTENTION_H
#define COMMON_OPERATORS_ATTENTION_H

#define ATTENTION_OPERATORS(X)                                                                     \
    X(Attention, attention, 3, 7, 0, "0120",                                                       \
      "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode "                 \
      "right_window_size scale softcap softmax_precision")                                         \
    X(CausalConvWithState, causal_conv_with_state, 2, 4, 0, "00",                                  \
      "activation=none|silu|swish dilation")                                                       \
    X(RotaryEmbedding, rotary_embedding, 3, 4, 0, "0", "interleaved num_heads rotary_embedding_dim")

#endif
