# shellcheck shell=bash
# Takes the place of a program that a launch script starts: it records the arguments, and does no harm.

program=${BATON_IMPORT_PROGRAM:-${0##*/}}

case "$program $*" in
    "mkdir "*)
        # The script may redirect its log into a new folder. Only those in the temporary folder are made.
        for path in "$@"; do
            if [[ $path != -* && $(realpath -m -- "$path") == "$BATON_IMPORT_FOLDER"/work/* ]]; then
                "$BATON_IMPORT_MKDIR" -p -- "$path"
            fi
        done
        exit 0
        ;;
    "hf download "* | "huggingface-cli download "*)
        # It prints a folder in the hub's cache, for which Baton takes the model's name.
        if [[ $# == 2 && -p /dev/stdout ]]; then
            printf '%s\n' "$2"
            exit 0
        fi
        ;;
    "tee "*)
        exec cat
        ;;
    "nvidia-smi -L" | "nvidia-smi --list-gpus" | "nvidia-smi --query-gpu="*" --format=csv,noheader")
        if [[ -n $BATON_IMPORT_NVIDIA_SMI ]]; then
            exec "$BATON_IMPORT_NVIDIA_SMI" "$@"
        fi
        ;;
esac

# Scripts tell other accelerators from a GPU by importing their package, which here is not installed.
bare_import='^import [[:alnum:]_.]+$'
if [[ $program == python* && $1 == -c && $2 =~ $bare_import ]]; then
    exit 1
fi

output=unread
if [[ -p /dev/stdout ]]; then
    output=read
fi
printf '%s\0' "$output" "$program" "$@" >> "$BATON_IMPORT_FOLDER/records/$$"
if [[ $output == read ]]; then
    for ((line = 0; line < BATON_IMPORT_LINES; line++)); do
        printf '%s%s\n' "$BATON_IMPORT_MARK" "$program"
    done
fi
