# Completion for convd and convctl. It reads their --help, so it always matches the installed
# version.

_convd_complete() {
    local program=$1 word=$2 choices=
    COMPREPLY=()
    if [[ $program == *convctl && $COMP_CWORD == 1 && $word != -* ]]; then
        choices=$("$program" --help | sed -n '/^Commands:/,/^$/s/^  \([a-z-]*\) .*/\1/p')
    elif [[ $word == -* ]]; then
        local command=()
        [[ $program != *convctl ]] || command=("${COMP_WORDS[1]}")
        choices=$("$program" "${command[@]}" --help 2>/dev/null |
            sed -n 's/^  \(-., \)\{0,1\}\(--[a-z0-9-]*\).*/\2/p')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

complete -o default -F _convd_complete convd convctl
