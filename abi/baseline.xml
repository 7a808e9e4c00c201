<abi-corpus version='2.1'>
  <elf-function-symbols>
    <elf-symbol name='attn_batch_advance' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_cache_slots' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_causal_conv' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_chain_verify' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_compress' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_ctx_create' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_ctx_destroy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_ctx_status' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_ctx_target' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_device_count' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_device_describe' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_dtype_name' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_dtype_size' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_gate' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_gather' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_graph_begin' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_graph_destroy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_graph_end' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_graph_launch' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_index' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_index_query' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_kv_copy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_kv_write' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_mask_pack' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_merge' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_pages_select' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_create' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_destroy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_inspect' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_run' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_schedule' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_slots' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_plan_status' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_query' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_recur' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_recur_query' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_rms_norm' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_rope' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_rope_write' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_sample' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_segment_matmul' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_status_name' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_stream_create' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_stream_destroy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_stream_sync' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_tensor_alloc' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_tensor_copy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_tensor_create' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_tensor_describe' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_tensor_destroy' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_tensor_set' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_top_k' version='ATTN_1.1' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_variant_count' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_variant_describe' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
    <elf-symbol name='attn_version' version='ATTN_1.0' is-default-version='yes' type='func-type' binding='global-binding' visibility='default-visibility' is-defined='yes'/>
  </elf-function-symbols>
  <abi-instr address-size='64' path='main.c' language='LANG_C99'>
    <type-decl name='char' size-in-bits='8' id='a84c031d'/>
    <array-type-def dimensions='1' type-id='a84c031d' size-in-bits='1856' id='3446c6b4'>
      <subrange length='232' type-id='f0981eeb' id='59caa7bc'/>
    </array-type-def>
    <array-type-def dimensions='1' type-id='a84c031d' size-in-bits='512' id='59daf3ef'>
      <subrange length='64' type-id='f0981eeb' id='b10be967'/>
    </array-type-def>
    <array-type-def dimensions='1' type-id='a84c031d' size-in-bits='768' id='53f428e8'>
      <subrange length='96' type-id='f0981eeb' id='1df62250'/>
    </array-type-def>
    <type-decl name='float' size-in-bits='32' id='a6c45d85'/>
    <type-decl name='int' size-in-bits='32' id='95e97e5e'/>
    <array-type-def dimensions='1' type-id='3ff5601b' size-in-bits='128' id='a85e133a'>
      <subrange length='4' type-id='f0981eeb' id='16fe7105'/>
    </array-type-def>
    <array-type-def dimensions='1' type-id='9da381c4' size-in-bits='384' id='2de31ed9'>
      <subrange length='6' type-id='f0981eeb' id='52fa524b'/>
    </array-type-def>
    <type-decl name='long int' size-in-bits='64' id='95e97e5f'/>
    <class-decl name='attn_args' size-in-bits='1088' is-struct='yes' visibility='default' id='ad7e4ace'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='lse' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='scratch' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='scale' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='352'>
        <var-decl name='out_scale' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='soft_cap' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='416'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='sinks' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='alibi_slopes' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='mask' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='mask_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='q_tail' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='768'>
        <var-decl name='rope_frequencies' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='832'>
        <var-decl name='selected_pages' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='896'>
        <var-decl name='q_scales' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='960'>
        <var-decl name='new_k' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='1024'>
        <var-decl name='new_v' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_batch' size-in-bits='704' is-struct='yes' visibility='default' id='5fc289ed'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='requests' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q_len' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='kv_len' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='q_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='kv_lens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='kv_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='last_page_len' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='live_requests' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='positions' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='key_ranges' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='prefixes' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='672'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_batch_advance_args' size-in-bits='384' is-struct='yes' visibility='default' id='3d5c3f0c'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='q_len' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='kv_lens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='q_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='kv_limits' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='rejected' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='352'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_cache' size-in-bits='1024' is-struct='yes' visibility='default' id='c7a8084f'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='layout' type-id='aee97202' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='k' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='v' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='pages' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='starts' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='rows' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='k_scale' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='416'>
        <var-decl name='v_scale' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='k_scales' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='v_scales' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='k_zeros' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='v_zeros' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='k_tail' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='768'>
        <var-decl name='k_min' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='832'>
        <var-decl name='k_max' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='896'>
        <var-decl name='ends' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='960'>
        <var-decl name='v_tail' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_cache_slots_args' size-in-bits='256' is-struct='yes' visibility='default' id='168932df'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='requests' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='positions' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='slots' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_causal_conv_args' size-in-bits='384' is-struct='yes' visibility='default' id='c12992b7'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='x' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='weight' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='bias' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='state' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_chain_verify_args' size-in-bits='576' is-struct='yes' visibility='default' id='5fcda2b8'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='draft_tokens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='draft_probabilities' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='target_probabilities' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='seeds' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='tokens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='rejected' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='passed' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_compress_args' size-in-bits='768' is-struct='yes' visibility='default' id='085bffbd'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='kv_lens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='slots' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='x' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='gate' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='bias' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='state' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='entries' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='positions' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='ratio' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='736'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_config' size-in-bits='768' is-struct='yes' visibility='default' id='f3de88e9'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='inputs' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='q_heads' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='kv_heads' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='qk_dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='v_dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='224'>
        <var-decl name='q_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='k_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='288'>
        <var-decl name='v_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='out_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='352'>
        <var-decl name='page_size' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='max_requests' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='416'>
        <var-decl name='max_tokens' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='max_q_len' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='480'>
        <var-decl name='min_tier' type-id='e8088bb0' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='window' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='544'>
        <var-decl name='window_right' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='chunk' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='608'>
        <var-decl name='keep_first' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='page_budget' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='672'>
        <var-decl name='tail_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='scale_group' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='736'>
        <var-decl name='selection_size' type-id='3ff5601b' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_ctx_options' size-in-bits='192' is-struct='yes' visibility='default' id='c6d34939'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='device' type-id='6589f1a6' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='device_index' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='workers' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='arch_cap' type-id='1f1bcad4' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_device_info' size-in-bits='960' is-struct='yes' visibility='default' id='d200d2f2'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='arch' type-id='1f1bcad4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='workers' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='driver_version' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='memory_bytes' type-id='9c313c2d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='name' type-id='53f428e8' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_error' size-in-bits='2048' is-struct='yes' visibility='default' id='e61df183'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='status' type-id='e3cc5cf6' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='fault' type-id='771aafe8' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='index' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='value' type-id='9da381c4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='message' type-id='3446c6b4' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_gate_args' size-in-bits='256' is-struct='yes' visibility='default' id='a3122538'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='activation' type-id='59226f54' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='gate' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='up' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_gather_args' size-in-bits='256' is-struct='yes' visibility='default' id='788019ac'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='table' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='ids' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_index_args' size-in-bits='704' is-struct='yes' visibility='default' id='855f278b'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='kv_lens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='q' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='weights' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='key_counts' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='key_ranges' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='selected' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='scores' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='scratch' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='block_size' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='672'>
        <var-decl name='max_kv_len' type-id='3ff5601b' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_index_config' size-in-bits='256' is-struct='yes' visibility='default' id='d52909a4'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='heads' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='q_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='k_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='block_size' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='max_tokens' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='224'>
        <var-decl name='max_kv_len' type-id='3ff5601b' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_kv_copy_args' size-in-bits='192' is-struct='yes' visibility='default' id='6e4872ce'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='sources' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='targets' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_kv_write_args' size-in-bits='320' is-struct='yes' visibility='default' id='9d108dda'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='k' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='v' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='slots' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='k_tail' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_mask_pack_args' size-in-bits='320' is-struct='yes' visibility='default' id='e286271b'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='cells' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='out_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_merge_args' size-in-bits='448' is-struct='yes' visibility='default' id='814fe303'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='a' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='a_lse' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='b' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='b_lse' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='lse' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_pages_select_args' size-in-bits='384' is-struct='yes' visibility='default' id='11d21f6a'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='positions' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='requests' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='scores' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='pages' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_plan_slots_args' size-in-bits='256' is-struct='yes' visibility='default' id='88934132'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='slots' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='positions' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='requests' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_recur_args' size-in-bits='896' is-struct='yes' visibility='default' id='0ff7669c'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='rule' type-id='dbea1d72' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='decay' type-id='2016988a' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='q' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='k' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='v' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='a' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='b' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='a_log' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='dt_bias' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='skip' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='state' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='768'>
        <var-decl name='scale' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='800'>
        <var-decl name='lower_bound' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='832'>
        <var-decl name='dt_min' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='864'>
        <var-decl name='dt_max' type-id='a6c45d85' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_recur_config' size-in-bits='256' is-struct='yes' visibility='default' id='6d6c0027'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='rule' type-id='dbea1d72' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='qk_dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='v_dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='state_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='channel_a_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='224'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_rms_norm_args' size-in-bits='448' is-struct='yes' visibility='default' id='57cf15ca'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='x' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='weight' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='residual' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='epsilon' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='352'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='gate' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_rope_args' size-in-bits='1024' is-struct='yes' visibility='default' id='7f066089'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='positions' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='q' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='k' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='q_out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='k_out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='frequencies' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='table' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='width' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='544'>
        <var-decl name='theta' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='factor' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='608'>
        <var-decl name='original_length' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='low_turns' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='672'>
        <var-decl name='high_turns' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='sections' type-id='a85e133a' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='832'>
        <var-decl name='q_weight' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='896'>
        <var-decl name='k_weight' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='960'>
        <var-decl name='epsilon' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='992'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_sample_args' size-in-bits='832' is-struct='yes' visibility='default' id='cf464dcb'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='logits' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='rows' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='seeds' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='temperature' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='352'>
        <var-decl name='top_k' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='top_p' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='416'>
        <var-decl name='min_p' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='temperatures' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='top_ks' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='top_ps' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='min_ps' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='tokens' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='768'>
        <var-decl name='probabilities' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_segment_matmul_args' size-in-bits='448' is-struct='yes' visibility='default' id='26c373bf'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='x' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='weights' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='adapters' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='out' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='scale' type-id='a6c45d85' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='416'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_state_batch' size-in-bits='448' is-struct='yes' visibility='default' id='be166bff'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='flags' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q_offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='read_slots' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='accepted' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='has_state' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='write_slots' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='write_after' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_support' size-in-bits='704' is-struct='yes' visibility='default' id='f3f01846'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='tier' type-id='e8088bb0' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='state_bytes' type-id='9c313c2d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='scratch_bytes' type-id='9c313c2d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='kernel' type-id='59daf3ef' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_target' size-in-bits='96' is-struct='yes' visibility='default' id='e405a61e'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='arch' type-id='1f1bcad4' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='workers' type-id='3ff5601b' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_tensor_desc' size-in-bits='1024' is-struct='yes' visibility='default' id='91a1cd42'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='device' type-id='6589f1a6' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='device_index' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='rank' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='address' type-id='9c313c2d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='shape' type-id='2de31ed9' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='640'>
        <var-decl name='strides' type-id='2de31ed9' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_top_k_args' size-in-bits='640' is-struct='yes' visibility='default' id='edef79a0'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='page_size' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='scores' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='starts' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='ends' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='256'>
        <var-decl name='lengths' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='320'>
        <var-decl name='offsets' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='384'>
        <var-decl name='pages' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='448'>
        <var-decl name='page_rows' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='512'>
        <var-decl name='indices' type-id='61db726d' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='576'>
        <var-decl name='values' type-id='61db726d' visibility='default'/>
      </data-member>
    </class-decl>
    <class-decl name='attn_variant' size-in-bits='768' is-struct='yes' visibility='default' id='8613d3bc'>
      <data-member access='public' layout-offset-in-bits='0'>
        <var-decl name='struct_size' type-id='8f92235e' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='32'>
        <var-decl name='tier' type-id='e8088bb0' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='64'>
        <var-decl name='q_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='96'>
        <var-decl name='kv_dtype' type-id='3b09c510' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='128'>
        <var-decl name='head_dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='160'>
        <var-decl name='max_rows' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='192'>
        <var-decl name='kernel' type-id='59daf3ef' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='704'>
        <var-decl name='v_dim' type-id='3ff5601b' visibility='default'/>
      </data-member>
      <data-member access='public' layout-offset-in-bits='736'>
        <var-decl name='reserved' type-id='8f92235e' visibility='default'/>
      </data-member>
    </class-decl>
    <typedef-decl name='__int32_t' type-id='95e97e5e' id='33f57a65'/>
    <typedef-decl name='__int64_t' type-id='95e97e5f' id='0c9942d2'/>
    <typedef-decl name='__uint32_t' type-id='f0981eec' id='62f1140c'/>
    <typedef-decl name='__uint64_t' type-id='f0981eeb' id='8910171f'/>
    <typedef-decl name='attn_activation' type-id='8f92235e' id='59226f54'/>
    <typedef-decl name='attn_arch' type-id='8f92235e' id='1f1bcad4'/>
    <typedef-decl name='attn_args' type-id='ad7e4ace' id='12112901'/>
    <typedef-decl name='attn_batch' type-id='5fc289ed' id='125af3d4'/>
    <typedef-decl name='attn_batch_advance_args' type-id='3d5c3f0c' id='e5e004ab'/>
    <typedef-decl name='attn_cache' type-id='c7a8084f' id='895063a6'/>
    <typedef-decl name='attn_cache_slots_args' type-id='168932df' id='595feba8'/>
    <typedef-decl name='attn_causal_conv_args' type-id='c12992b7' id='dca386e0'/>
    <typedef-decl name='attn_chain_verify_args' type-id='5fcda2b8' id='e2ffbbfd'/>
    <typedef-decl name='attn_compress_args' type-id='085bffbd' id='ab206be4'/>
    <typedef-decl name='attn_config' type-id='f3de88e9' id='690e76ba'/>
    <typedef-decl name='attn_ctx' type-id='f2be6ea4' id='710e0709'/>
    <typedef-decl name='attn_ctx_options' type-id='c6d34939' id='ab80506c'/>
    <typedef-decl name='attn_decay' type-id='8f92235e' id='2016988a'/>
    <typedef-decl name='attn_device' type-id='8f92235e' id='6589f1a6'/>
    <typedef-decl name='attn_device_info' type-id='d200d2f2' id='c7cd703f'/>
    <typedef-decl name='attn_dtype' type-id='8f92235e' id='3b09c510'/>
    <typedef-decl name='attn_error' type-id='e61df183' id='772652ba'/>
    <typedef-decl name='attn_fault' type-id='8f92235e' id='771aafe8'/>
    <typedef-decl name='attn_gate_args' type-id='a3122538' id='cca822b1'/>
    <typedef-decl name='attn_gather_args' type-id='788019ac' id='b04e8141'/>
    <typedef-decl name='attn_graph' type-id='1902b9a9' id='1dba9ba0'/>
    <typedef-decl name='attn_index_args' type-id='855f278b' id='b8562b6c'/>
    <typedef-decl name='attn_index_config' type-id='d52909a4' id='f7f945f7'/>
    <typedef-decl name='attn_kv_copy_args' type-id='6e4872ce' id='e970d00d'/>
    <typedef-decl name='attn_kv_write_args' type-id='9d108dda' id='5c7f240f'/>
    <typedef-decl name='attn_layout' type-id='8f92235e' id='aee97202'/>
    <typedef-decl name='attn_mask_pack_args' type-id='e286271b' id='88e77750'/>
    <typedef-decl name='attn_merge_args' type-id='814fe303' id='5564c074'/>
    <typedef-decl name='attn_pages_select_args' type-id='11d21f6a' id='ea0cb9fb'/>
    <typedef-decl name='attn_plan' type-id='2fc5f9f4' id='0944825f'/>
    <typedef-decl name='attn_plan_slots_args' type-id='88934132' id='8242186f'/>
    <typedef-decl name='attn_recur_args' type-id='0ff7669c' id='bea26d2f'/>
    <typedef-decl name='attn_recur_config' type-id='6d6c0027' id='ff39de90'/>
    <typedef-decl name='attn_rms_norm_args' type-id='57cf15ca' id='75770c07'/>
    <typedef-decl name='attn_rope_args' type-id='7f066089' id='23f6913c'/>
    <typedef-decl name='attn_rule' type-id='8f92235e' id='dbea1d72'/>
    <typedef-decl name='attn_sample_args' type-id='cf464dcb' id='205724fe'/>
    <typedef-decl name='attn_segment_matmul_args' type-id='26c373bf' id='f0c1e242'/>
    <typedef-decl name='attn_state_batch' type-id='be166bff' id='d24951d6'/>
    <typedef-decl name='attn_status' type-id='8f92235e' id='e3cc5cf6'/>
    <typedef-decl name='attn_stream' type-id='9c313c2d' id='4099f3d4'/>
    <typedef-decl name='attn_support' type-id='f3f01846' id='04be78b3'/>
    <typedef-decl name='attn_target' type-id='e405a61e' id='54d07af5'/>
    <typedef-decl name='attn_tensor' type-id='03d3c9f2' id='515c1565'/>
    <typedef-decl name='attn_tensor_desc' type-id='91a1cd42' id='70ed88af'/>
    <typedef-decl name='attn_tier' type-id='8f92235e' id='e8088bb0'/>
    <typedef-decl name='attn_top_k_args' type-id='edef79a0' id='43e7b0db'/>
    <typedef-decl name='attn_variant' type-id='8613d3bc' id='23f95a4d'/>
    <typedef-decl name='int32_t' type-id='33f57a65' id='3ff5601b'/>
    <typedef-decl name='int64_t' type-id='0c9942d2' id='9da381c4'/>
    <typedef-decl name='uint32_t' type-id='62f1140c' id='8f92235e'/>
    <typedef-decl name='uint64_t' type-id='8910171f' id='9c313c2d'/>
    <type-decl name='unsigned int' size-in-bits='32' id='f0981eec'/>
    <type-decl name='unsigned long int' size-in-bits='64' id='f0981eeb'/>
    <pointer-type-def type-id='710e0709' size-in-bits='64' id='3e98c132'/>
    <pointer-type-def type-id='3e98c132' size-in-bits='64' id='a277f8c8'/>
    <pointer-type-def type-id='c7cd703f' size-in-bits='64' id='f7fbf830'/>
    <pointer-type-def type-id='772652ba' size-in-bits='64' id='240c75f3'/>
    <pointer-type-def type-id='1dba9ba0' size-in-bits='64' id='c8567c41'/>
    <pointer-type-def type-id='c8567c41' size-in-bits='64' id='cb25dc71'/>
    <pointer-type-def type-id='0944825f' size-in-bits='64' id='a42b1282'/>
    <pointer-type-def type-id='a42b1282' size-in-bits='64' id='17ce5e78'/>
    <pointer-type-def type-id='4099f3d4' size-in-bits='64' id='757f02d3'/>
    <pointer-type-def type-id='04be78b3' size-in-bits='64' id='402535ac'/>
    <pointer-type-def type-id='54d07af5' size-in-bits='64' id='40ed5324'/>
    <pointer-type-def type-id='515c1565' size-in-bits='64' id='9a1de590'/>
    <pointer-type-def type-id='9a1de590' size-in-bits='64' id='5710a3ce'/>
    <pointer-type-def type-id='70ed88af' size-in-bits='64' id='1a4fcde0'/>
    <pointer-type-def type-id='23f95a4d' size-in-bits='64' id='0975ea9a'/>
    <qualified-type-def type-id='12112901' const='yes' id='33cbc651'/>
    <pointer-type-def type-id='33cbc651' size-in-bits='64' id='04c973a1'/>
    <qualified-type-def type-id='125af3d4' const='yes' id='d59e6be4'/>
    <pointer-type-def type-id='d59e6be4' size-in-bits='64' id='1663b54a'/>
    <qualified-type-def type-id='e5e004ab' const='yes' id='5560a5bb'/>
    <pointer-type-def type-id='5560a5bb' size-in-bits='64' id='f824a343'/>
    <qualified-type-def type-id='895063a6' const='yes' id='d8a6b756'/>
    <pointer-type-def type-id='d8a6b756' size-in-bits='64' id='8a72d834'/>
    <qualified-type-def type-id='595feba8' const='yes' id='c6238918'/>
    <pointer-type-def type-id='c6238918' size-in-bits='64' id='1bf0f9b6'/>
    <qualified-type-def type-id='dca386e0' const='yes' id='98e34f10'/>
    <pointer-type-def type-id='98e34f10' size-in-bits='64' id='e7d5b84e'/>
    <qualified-type-def type-id='e2ffbbfd' const='yes' id='5281e8cd'/>
    <pointer-type-def type-id='5281e8cd' size-in-bits='64' id='c981a3a5'/>
    <qualified-type-def type-id='ab206be4' const='yes' id='7bfbcfb4'/>
    <pointer-type-def type-id='7bfbcfb4' size-in-bits='64' id='cb67d5ba'/>
    <qualified-type-def type-id='690e76ba' const='yes' id='b663d30a'/>
    <pointer-type-def type-id='b663d30a' size-in-bits='64' id='3f255b60'/>
    <qualified-type-def type-id='710e0709' const='yes' id='fb94b8f9'/>
    <pointer-type-def type-id='fb94b8f9' size-in-bits='64' id='de1ef429'/>
    <qualified-type-def type-id='ab80506c' const='yes' id='a6a2fddc'/>
    <pointer-type-def type-id='a6a2fddc' size-in-bits='64' id='4895ca42'/>
    <qualified-type-def type-id='cca822b1' const='yes' id='3eaaa361'/>
    <pointer-type-def type-id='3eaaa361' size-in-bits='64' id='f19f0f11'/>
    <qualified-type-def type-id='b04e8141' const='yes' id='c5964ed1'/>
    <pointer-type-def type-id='c5964ed1' size-in-bits='64' id='069e5521'/>
    <qualified-type-def type-id='b8562b6c' const='yes' id='3d388afc'/>
    <pointer-type-def type-id='3d388afc' size-in-bits='64' id='36028ee2'/>
    <qualified-type-def type-id='f7f945f7' const='yes' id='dfd3b887'/>
    <pointer-type-def type-id='dfd3b887' size-in-bits='64' id='074bb857'/>
    <qualified-type-def type-id='e970d00d' const='yes' id='7d725ebd'/>
    <pointer-type-def type-id='7d725ebd' size-in-bits='64' id='120ae7b5'/>
    <qualified-type-def type-id='5c7f240f' const='yes' id='6ff57eff'/>
    <pointer-type-def type-id='6ff57eff' size-in-bits='64' id='1476a94f'/>
    <qualified-type-def type-id='88e77750' const='yes' id='4ac3c5a0'/>
    <pointer-type-def type-id='4ac3c5a0' size-in-bits='64' id='3c2ff83e'/>
    <qualified-type-def type-id='5564c074' const='yes' id='9e2b3984'/>
    <pointer-type-def type-id='9e2b3984' size-in-bits='64' id='ac0bccea'/>
    <qualified-type-def type-id='ea0cb9fb' const='yes' id='4111b22b'/>
    <pointer-type-def type-id='4111b22b' size-in-bits='64' id='6fdb3793'/>
    <qualified-type-def type-id='0944825f' const='yes' id='30d0028f'/>
    <pointer-type-def type-id='30d0028f' size-in-bits='64' id='7c7429bf'/>
    <qualified-type-def type-id='8242186f' const='yes' id='65152f1f'/>
    <pointer-type-def type-id='65152f1f' size-in-bits='64' id='5559506f'/>
    <qualified-type-def type-id='bea26d2f' const='yes' id='fc84b47f'/>
    <pointer-type-def type-id='fc84b47f' size-in-bits='64' id='d9e7e1cf'/>
    <qualified-type-def type-id='ff39de90' const='yes' id='6fe2efa0'/>
    <pointer-type-def type-id='6fe2efa0' size-in-bits='64' id='ac3f163e'/>
    <qualified-type-def type-id='75770c07' const='yes' id='003316d7'/>
    <pointer-type-def type-id='003316d7' size-in-bits='64' id='4d6d3047'/>
    <qualified-type-def type-id='23f6913c' const='yes' id='ca5f120c'/>
    <pointer-type-def type-id='ca5f120c' size-in-bits='64' id='b9a991d2'/>
    <qualified-type-def type-id='205724fe' const='yes' id='8ae554ce'/>
    <pointer-type-def type-id='8ae554ce' size-in-bits='64' id='8b04a2ec'/>
    <qualified-type-def type-id='f0c1e242' const='yes' id='e1c1fd32'/>
    <pointer-type-def type-id='e1c1fd32' size-in-bits='64' id='7c616cc8'/>
    <qualified-type-def type-id='d24951d6' const='yes' id='25a43666'/>
    <pointer-type-def type-id='25a43666' size-in-bits='64' id='8d8179a4'/>
    <qualified-type-def type-id='54d07af5' const='yes' id='d74777e5'/>
    <pointer-type-def type-id='d74777e5' size-in-bits='64' id='b4819add'/>
    <qualified-type-def type-id='515c1565' const='yes' id='d5af3bd5'/>
    <pointer-type-def type-id='d5af3bd5' size-in-bits='64' id='61db726d'/>
    <qualified-type-def type-id='70ed88af' const='yes' id='bbc55cbf'/>
    <pointer-type-def type-id='bbc55cbf' size-in-bits='64' id='2cb0be8f'/>
    <qualified-type-def type-id='43e7b0db' const='yes' id='e870e0eb'/>
    <pointer-type-def type-id='e870e0eb' size-in-bits='64' id='aab1cfd3'/>
    <qualified-type-def type-id='a84c031d' const='yes' id='9b45d938'/>
    <pointer-type-def type-id='9b45d938' size-in-bits='64' id='80f4b756'/>
    <pointer-type-def type-id='3ff5601b' size-in-bits='64' id='4aafb922'/>
    <class-decl name='attn_ctx' is-struct='yes' visibility='default' is-declaration-only='yes' id='f2be6ea4'/>
    <class-decl name='attn_graph' is-struct='yes' visibility='default' is-declaration-only='yes' id='1902b9a9'/>
    <class-decl name='attn_plan' is-struct='yes' visibility='default' is-declaration-only='yes' id='2fc5f9f4'/>
    <class-decl name='attn_tensor' is-struct='yes' visibility='default' is-declaration-only='yes' id='03d3c9f2'/>
    <type-decl name='void' id='48b5725f'/>
    <function-decl name='attn_version' mangled-name='attn_version' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_version@@ATTN_1.0'>
      <return type-id='8f92235e'/>
    </function-decl>
    <function-decl name='attn_status_name' mangled-name='attn_status_name' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_status_name@@ATTN_1.0'>
      <parameter type-id='e3cc5cf6'/>
      <return type-id='80f4b756'/>
    </function-decl>
    <function-decl name='attn_device_count' mangled-name='attn_device_count' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_device_count@@ATTN_1.0'>
      <parameter type-id='6589f1a6'/>
      <parameter type-id='4aafb922'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_device_describe' mangled-name='attn_device_describe' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_device_describe@@ATTN_1.0'>
      <parameter type-id='6589f1a6'/>
      <parameter type-id='3ff5601b'/>
      <parameter type-id='f7fbf830'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_ctx_create' mangled-name='attn_ctx_create' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_ctx_create@@ATTN_1.0'>
      <parameter type-id='4895ca42'/>
      <parameter type-id='a277f8c8'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_ctx_destroy' mangled-name='attn_ctx_destroy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_ctx_destroy@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <return type-id='48b5725f'/>
    </function-decl>
    <function-decl name='attn_ctx_target' mangled-name='attn_ctx_target' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_ctx_target@@ATTN_1.0'>
      <parameter type-id='de1ef429'/>
      <parameter type-id='40ed5324'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_ctx_status' mangled-name='attn_ctx_status' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_ctx_status@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_dtype_size' mangled-name='attn_dtype_size' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_dtype_size@@ATTN_1.0'>
      <parameter type-id='3b09c510'/>
      <return type-id='8f92235e'/>
    </function-decl>
    <function-decl name='attn_dtype_name' mangled-name='attn_dtype_name' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_dtype_name@@ATTN_1.0'>
      <parameter type-id='3b09c510'/>
      <return type-id='80f4b756'/>
    </function-decl>
    <function-decl name='attn_tensor_create' mangled-name='attn_tensor_create' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_tensor_create@@ATTN_1.0'>
      <parameter type-id='2cb0be8f'/>
      <parameter type-id='5710a3ce'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_tensor_set' mangled-name='attn_tensor_set' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_tensor_set@@ATTN_1.0'>
      <parameter type-id='9a1de590'/>
      <parameter type-id='2cb0be8f'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_tensor_describe' mangled-name='attn_tensor_describe' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_tensor_describe@@ATTN_1.0'>
      <parameter type-id='61db726d'/>
      <parameter type-id='1a4fcde0'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_tensor_destroy' mangled-name='attn_tensor_destroy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_tensor_destroy@@ATTN_1.0'>
      <parameter type-id='9a1de590'/>
      <return type-id='48b5725f'/>
    </function-decl>
    <function-decl name='attn_query' mangled-name='attn_query' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_query@@ATTN_1.0'>
      <parameter type-id='b4819add'/>
      <parameter type-id='3f255b60'/>
      <parameter type-id='402535ac'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_variant_count' mangled-name='attn_variant_count' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_variant_count@@ATTN_1.0'>
      <parameter type-id='b4819add'/>
      <parameter type-id='4aafb922'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_variant_describe' mangled-name='attn_variant_describe' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_variant_describe@@ATTN_1.0'>
      <parameter type-id='b4819add'/>
      <parameter type-id='3ff5601b'/>
      <parameter type-id='0975ea9a'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_plan_create' mangled-name='attn_plan_create' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_create@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='3f255b60'/>
      <parameter type-id='17ce5e78'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_plan_destroy' mangled-name='attn_plan_destroy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_destroy@@ATTN_1.0'>
      <parameter type-id='a42b1282'/>
      <return type-id='48b5725f'/>
    </function-decl>
    <function-decl name='attn_plan_schedule' mangled-name='attn_plan_schedule' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_schedule@@ATTN_1.0'>
      <parameter type-id='a42b1282'/>
      <parameter type-id='1663b54a'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_plan_run' mangled-name='attn_plan_run' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_run@@ATTN_1.0'>
      <parameter type-id='a42b1282'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='04c973a1'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_plan_inspect' mangled-name='attn_plan_inspect' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_inspect@@ATTN_1.0'>
      <parameter type-id='7c7429bf'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='04c973a1'/>
      <parameter type-id='402535ac'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_plan_status' mangled-name='attn_plan_status' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_status@@ATTN_1.0'>
      <parameter type-id='a42b1282'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_plan_slots' mangled-name='attn_plan_slots' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_plan_slots@@ATTN_1.0'>
      <parameter type-id='a42b1282'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='5559506f'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_cache_slots' mangled-name='attn_cache_slots' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_cache_slots@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='1bf0f9b6'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_kv_write' mangled-name='attn_kv_write' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_kv_write@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='1476a94f'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_kv_copy' mangled-name='attn_kv_copy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_kv_copy@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='120ae7b5'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_merge' mangled-name='attn_merge' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_merge@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='ac0bccea'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_batch_advance' mangled-name='attn_batch_advance' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_batch_advance@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='f824a343'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_mask_pack' mangled-name='attn_mask_pack' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_mask_pack@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='3c2ff83e'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_pages_select' mangled-name='attn_pages_select' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_pages_select@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='6fdb3793'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_top_k' mangled-name='attn_top_k' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_top_k@@ATTN_1.1'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='aab1cfd3'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_index' mangled-name='attn_index' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_index@@ATTN_1.1'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='36028ee2'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_index_query' mangled-name='attn_index_query' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_index_query@@ATTN_1.1'>
      <parameter type-id='b4819add'/>
      <parameter type-id='074bb857'/>
      <parameter type-id='402535ac'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_compress' mangled-name='attn_compress' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_compress@@ATTN_1.1'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='cb67d5ba'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_rope' mangled-name='attn_rope' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_rope@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='b9a991d2'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_rope_write' mangled-name='attn_rope_write' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_rope_write@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8a72d834'/>
      <parameter type-id='b9a991d2'/>
      <parameter type-id='1476a94f'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_rms_norm' mangled-name='attn_rms_norm' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_rms_norm@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='4d6d3047'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_gate' mangled-name='attn_gate' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_gate@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='f19f0f11'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_gather' mangled-name='attn_gather' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_gather@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='069e5521'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_segment_matmul' mangled-name='attn_segment_matmul' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_segment_matmul@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='7c616cc8'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_sample' mangled-name='attn_sample' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_sample@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8b04a2ec'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_chain_verify' mangled-name='attn_chain_verify' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_chain_verify@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='c981a3a5'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_causal_conv' mangled-name='attn_causal_conv' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_causal_conv@@ATTN_1.1'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8d8179a4'/>
      <parameter type-id='e7d5b84e'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_recur' mangled-name='attn_recur' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_recur@@ATTN_1.1'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='8d8179a4'/>
      <parameter type-id='d9e7e1cf'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_recur_query' mangled-name='attn_recur_query' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_recur_query@@ATTN_1.1'>
      <parameter type-id='b4819add'/>
      <parameter type-id='ac3f163e'/>
      <parameter type-id='402535ac'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_tensor_alloc' mangled-name='attn_tensor_alloc' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_tensor_alloc@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='2cb0be8f'/>
      <parameter type-id='5710a3ce'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_tensor_copy' mangled-name='attn_tensor_copy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_tensor_copy@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='61db726d'/>
      <parameter type-id='61db726d'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_stream_create' mangled-name='attn_stream_create' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_stream_create@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='757f02d3'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_stream_sync' mangled-name='attn_stream_sync' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_stream_sync@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_stream_destroy' mangled-name='attn_stream_destroy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_stream_destroy@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='4099f3d4'/>
      <return type-id='48b5725f'/>
    </function-decl>
    <function-decl name='attn_graph_begin' mangled-name='attn_graph_begin' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_graph_begin@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_graph_end' mangled-name='attn_graph_end' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_graph_end@@ATTN_1.0'>
      <parameter type-id='3e98c132'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='cb25dc71'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_graph_launch' mangled-name='attn_graph_launch' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_graph_launch@@ATTN_1.0'>
      <parameter type-id='c8567c41'/>
      <parameter type-id='4099f3d4'/>
      <parameter type-id='240c75f3'/>
      <return type-id='e3cc5cf6'/>
    </function-decl>
    <function-decl name='attn_graph_destroy' mangled-name='attn_graph_destroy' visibility='default' binding='global' size-in-bits='64' elf-symbol-id='attn_graph_destroy@@ATTN_1.0'>
      <parameter type-id='c8567c41'/>
      <return type-id='48b5725f'/>
    </function-decl>
  </abi-instr>
</abi-corpus>
