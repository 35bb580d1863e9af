# shellcheck shell=bash
# Takes the place of a launch script's `source`. It gets the count of the script's own arguments, those arguments, the
# file, and any arguments for the file.

_baton_file=${*:$1+2:1}
_baton_arguments=("${@:$1+3}")
if ((${#_baton_arguments[@]} == 0)); then
    _baton_arguments=("${@:2:$1}")
fi

# An environment only brings programs, and those are stand-ins here.
if [[ $_baton_file == */activate || $_baton_file == */conda.sh ]]; then
    return 0
fi

# The script runs in an empty folder, so a file that it expects there is read from the user's.
if [[ ! -e $_baton_file && $PWD == "$BATON_IMPORT_FOLDER"/work ]]; then
    _baton_file=${_baton_file#"$PWD"/}
    if [[ $_baton_file != /* ]]; then
        _baton_file=$BATON_IMPORT_USERS_FOLDER/$_baton_file
    fi
fi
if [[ ! -e $_baton_file ]]; then
    printf '%s\0' read source "$_baton_file" >> "$BATON_IMPORT_FOLDER/records/source-$BASHPID-$RANDOM"
fi

builtin source "$_baton_file" "${_baton_arguments[@]}"
