package language

import (
	"path"
	"strconv"
	"strings"
)

// Command is a program and its arguments. The program may list alternatives, as in "bash|sh".
type Command []string

// UnmarshalYAML takes a list, or a line for the shell. The job's arguments are added to the line's last command.
func (c *Command) UnmarshalYAML(decode func(any) error) error {
	var line string
	if decode(&line) != nil {
		return decode((*[]string)(c))
	}
	if line = strings.TrimSpace(line); line != "" {
		*c = shell(line + ` "$@"`)
	}
	return nil
}

func shell(script string, args ...string) Command {
	return append(Command{"/bin/sh", "-c", script, "sh"}, args...)
}

// Placement fills a command's placeholders.
type Placement struct {
	// Dir holds the code, and Sources names the files in it that are in the language, the main one first.
	Dir     string
	Sources []string
	CPUs    int
	Memory  int64
}

// Expand returns the command with {dir}, {file}, {cpus} and {memory} replaced,
// and with one argument for each source file in place of {sources}. In a shell line those are quoted.
func (c Command) Expand(p Placement) []string {
	args := make([]string, 0, len(c))
	for _, arg := range c {
		switch {
		case arg == "{sources}":
			args = append(args, p.paths()...)
		case strings.Contains(arg, "{"):
			arg = strings.ReplaceAll(arg, "{dir}", p.Dir)
			arg = strings.ReplaceAll(arg, "{file}", path.Join(p.Dir, p.Sources[0]))
			arg = strings.ReplaceAll(arg, "{cpus}", strconv.Itoa(p.CPUs))
			arg = strings.ReplaceAll(arg, "{memory}", strconv.FormatInt(p.Memory, 10))
			if strings.Contains(arg, "{sources}") { // last, as these names are the job's
				arg = strings.ReplaceAll(arg, "{sources}", quote(p.paths()))
			}
			args = append(args, arg)
		default:
			args = append(args, arg)
		}
	}
	return args
}

// paths returns the sources as absolute paths, which no compiler takes for options.
func (p Placement) paths() []string {
	paths := make([]string, len(p.Sources))
	for i, name := range p.Sources {
		paths[i] = path.Join(p.Dir, name)
	}
	return paths
}

func quote(words []string) string {
	for i, word := range words {
		words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(words, " ")
}
