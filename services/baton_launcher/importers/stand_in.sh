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
    printf '%s%s\n' "$BATON_IMPORT_MARK" "$program"
fi
