# Each kernel becomes a fatbin. One generated C file embeds them all and holds the variant table.

# runtime/core/operator.h says which files each of these has.
operators = [
    'batch_advance',
    'cache_slots',
    'gate',
    'gather',
    'kv_bounds',
    'kv_copy',
    'kv_write',
    'merge',
    'mask_pack',
    'plan_slots',
    'rms_norm',
    'rope',
    'sample',
    'segment_matmul',
    'pages_select',
    'chain_verify',
    'causal_conv',
    'recur',
    'top_k',
    'index',
    'compress',
]

variants_script = find_program('variants.py')
# variants.py reads this. Reading it here too makes a change to it configure the build again.
format_table = files('contract/formats/table.h')
import('fs').read(format_table[0])

# GPUs after sm90 have no kernels of their own. Naming one builds the sm80 kernels, and assembles
# their PTX for it, which its driver would otherwise do at first use.
architectures = []
assembled_ahead = []
foreach arch : with_cuda ? get_option('architectures') : []
    number = arch.substring(2)
    is_after_sm90 = number.to_int() > 90
    if is_after_sm90
        if 'sm_' + number not in run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
            error('architectures: @0@ needs the nvcc of CUDA 12.8 or later'.format(arch))
        endif
        assembled_ahead += '-gencode=arch=compute_80,code=sm_' + number
    endif
    kernels_of = is_after_sm90 ? 'sm80' : arch
    architectures += kernels_of in architectures ? [] : [kernels_of]
endforeach
selection = [','.join(architectures), ','.join(get_option('head_dims'))]
fatbins = []
cuda_include = declare_dependency()

if with_cuda
    # nvcc knows where its own headers are, however it was installed.
    dry_run = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true)
    cuda_headers = dry_run.stderr().split('INCLUDES="-I')[1].split('"')[0]
    cuda_include = declare_dependency(compile_args: ['-isystem', cuda_headers])

    # sm80 code also runs on sm86 and sm89, and its PTX serves the GPUs after sm90.
    gencode = {
        '75': ['-gencode=arch=compute_75,code=sm_75'],
        '80': ['-gencode=arch=compute_80,code=[sm_80,compute_80]'],
        '90': ['-gencode=arch=compute_90a,code=sm_90a'],
    }
    if get_option('older_on_sm90')
        gencode += {
            '75': ['-gencode=arch=compute_75,code=[sm_75,sm_90]'],
            '80': ['-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]'],
        }
    endif
    gencode += {'80': gencode['80'] + assembled_ahead}

    # These serve every architecture, so each has the machine code of all that are built.
    everywhere = []
    foreach arch : architectures
        number = arch == 'sm90' ? '90a' : arch.substring(2) # wgmma needs the a
        everywhere += '-gencode=arch=compute_@0@,code=sm_@0@'.format(number)
    endforeach
    if 'sm80' in architectures
        everywhere += ['-gencode=arch=compute_80,code=compute_80'] + assembled_ahead
    endif
    if get_option('older_on_sm90') and 'sm90' not in architectures
        everywhere += gencode['90']
    endif

    rules = [
        ['attn_schedule', 'schedule/schedule.cu', everywhere],
        ['attn_schedule_basic', 'schedule/schedule.cu', everywhere + ['-DVARIANT_FEATURES=0']],
        ['attn_mask_spans', 'schedule/mask_spans.cu', everywhere],
        ['attn_expand', 'expand/kernel.cu', everywhere],
        ['attn_combine', 'schedule/combine.cu', everywhere],
        ['attn_combine_basic', 'schedule/combine.cu', everywhere + ['-DVARIANT_FEATURES=0']],
        ['attn_fallback', 'fallback/kernel.cu', everywhere],
    ]
    foreach name : operators
        rules += [[name, 'ops' / name + '.cu', everywhere]]
    endforeach
    foreach line : run_command(variants_script, 'rules', selection, check: true).stdout().split('\n')
        words = line.split()
        if words.length() > 0
            flags = gencode[words[1]]
            foreach word : words
                flags += word.startswith('-D') ? [word] : []
            endforeach
            rules += [[words[0], words[2], flags]]
        endif
    endforeach

    # The kernels are tuned with the release that tools/dev/requirements/cuda.txt pins, so its
    # warnings alone are errors, and not in a build for later GPUs, where a kernel may spill.
    # CUDA 12 calls a variable unused if only a discarded `if constexpr` branch reads it.
    release = run_command(nvcc, '--version', check: true).stdout()
    is_as_tuned = 'release 13.0,' in release and assembled_ahead.length() == 0
    warnings = is_as_tuned ? ['-Werror=all-warnings'] : []
    warnings += 'release 12.' in release ? ['-diag-suppress=177,550'] : []

    compile_script = find_program('compile.py')
    bounds_script = find_program('code_bounds.py')
    # That saves a sixth. CUDA 13 compresses with Zstandard anyway, so it asks no more of a driver.
    packing = 'release 12.' in release ? [] : ['--compress-mode=size']
    foreach rule : rules
        prefetches_code = rule[1].contains('/wgmma/') or rule[1].startswith('decode/')
        kind = prefetches_code ? 'cubin' : 'fatbin'
        image = custom_target(
            input: rule[1],
            output: rule[0] + '.' + kind,
            depfile: rule[0] + '.d',
            command: [
                compile_script,
                nvcc,
                ['-' + kind, '-std=c++17', warnings, '-Xfatbin=-compress-all', packing],
                ['-I', meson.project_source_root() / 'abi', '-I', meson.current_source_dir()],
                ['-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@'],
                rule[2],
            ],
        )
        if prefetches_code
            image = custom_target(
                input: image,
                output: rule[0] + '.fatbin',
                command: [bounds_script, nvcc, '@INPUT@', '@OUTPUT@', gencode['90'], packing],
            )
        endif
        fatbins += image
    endforeach
endif

kernel_sources = custom_target(
    output: 'variants.c',
    depend_files: format_table,
    command: [variants_script, 'table', selection, '@OUTPUT@', fatbins],
)
