/* Streams and graphs, for hosts with no CUDA binding. */
#include <stdlib.h>

#include "api/context.h"
#include "core/error.h"

attn_status attn_stream_create(attn_ctx *ctx, attn_stream *stream, attn_error *error) {
    TRY(check_ctx(ctx, error));
    TRY(check_given("stream", stream, error));
    if (ctx->backend->stream_create)
        return ctx->backend->stream_create(ctx, stream, ERROR_OR_SPARE(error));
    *stream = 0;
    return ATTN_OK;
}

attn_status attn_stream_sync(attn_ctx *ctx, attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    if (ctx->backend->stream_sync)
        return ctx->backend->stream_sync(ctx, stream, ERROR_OR_SPARE(error));
    return ATTN_OK;
}

void attn_stream_destroy(attn_ctx *ctx, attn_stream stream) {
    if (ctx && ctx->backend->stream_destroy)
        ctx->backend->stream_destroy(ctx, stream);
}

static attn_status check_has_graphs(const attn_ctx *ctx, attn_error *error) {
    TRY(check_ctx(ctx, error));
    if (!ctx->backend->graph_begin)
        return fail(error, ATTN_UNSUPPORTED, "ctx: the CPU has no graphs");
    return ATTN_OK;
}

attn_status attn_graph_begin(attn_ctx *ctx, attn_stream stream, attn_error *error) {
    TRY(check_has_graphs(ctx, error));
    return ctx->backend->graph_begin(ctx, stream, ERROR_OR_SPARE(error));
}

attn_status attn_graph_end(attn_ctx *ctx, attn_stream stream, attn_graph **graph,
                           attn_error *error) {
    TRY(check_has_graphs(ctx, error));
    TRY(check_given("graph", graph, error));
    attn_graph *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory(error, "graph");
    *made = (attn_graph){.ctx = ctx};
    const attn_status status = ctx->backend->graph_end(made, stream, ERROR_OR_SPARE(error));
    if (status != ATTN_OK) {
        free(made);
        return status;
    }
    ctx_retain(ctx);
    *graph = made;
    return ATTN_OK;
}

attn_status attn_graph_launch(attn_graph *graph, attn_stream stream, attn_error *error) {
    TRY(check_given("graph", graph, error));
    return graph->ctx->backend->graph_launch(graph, stream, ERROR_OR_SPARE(error));
}

void attn_graph_destroy(attn_graph *graph) {
    if (!graph)
        return;
    graph->ctx->backend->graph_close(graph);
    attn_ctx_destroy(graph->ctx);
    free(graph);
}
