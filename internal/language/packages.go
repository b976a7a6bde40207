package language

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Limits of a dependency list.
const (
	MaxPackages    = 500
	maxPackageSize = 2048
	MaxDepsBytes   = 120 << 10
)

const operators = "<>=!~"

// ParsePackages reads lists of packages, parted by commas, spaces or line breaks, into one sorted set.
func ParsePackages(lists ...string) ([]string, error) {
	var packages []string
	size := 0
	for _, list := range lists {
		if size += len(list) + 1; size > MaxDepsBytes {
			return nil, fmt.Errorf("the list of dependencies is over %d bytes", MaxDepsBytes)
		}
		for line := range strings.Lines(cleanLines(list)) {
			packages = append(packages, splitLine(line)...)
		}
	}
	for _, p := range packages {
		if err := checkPackage(p); err != nil {
			return nil, err
		}
	}
	slices.Sort(packages)
	packages = slices.Compact(packages)
	if len(packages) > MaxPackages {
		return nil, fmt.Errorf("%d dependencies are more than the %d allowed", len(packages), MaxPackages)
	}
	return packages, nil
}

// AddPackages joins two sets. A package that both name gets the version that the second asks for.
func AddPackages(old, added []string) []string {
	name := func(p string) string {
		end := 1 + strings.IndexAny(p[min(1, len(p)):], operators+"[@;: ")
		if end == 0 || p[end] == ':' && strings.Contains(p, "/") { // a URL, not a gem and its version
			end = len(p)
		}
		return strings.ToLower(p[:end])
	}
	names := map[string]bool{}
	for _, p := range added {
		names[name(p)] = true
	}
	return append(slices.DeleteFunc(slices.Clone(old), func(p string) bool { return names[name(p)] }), added...)
}

// splitLine keeps together what a separator does not really part: "a>=2,<3", "a >= 2", "a[b, c]", "a @ URL".
func splitLine(line string) []string {
	line, marker, _ := strings.Cut(uncommented(line), ";")
	line, marker = strings.NewReplacer(`"`, "", "'", "").Replace(line), strings.TrimSpace(uncommented(strings.TrimSpace(marker)))
	var packages []string
	var current strings.Builder
	depth, comma := 0, false
	for _, word := range strings.Fields(strings.ReplaceAll(line, ",", " , ")) {
		if word == "," {
			comma = true
			continue
		}
		last := current.String()
		switch {
		case last == "":
		case comma && (depth > 0 || strings.ContainsAny(word[:1], operators)):
			current.WriteByte(',')
		case !comma && (strings.ContainsAny(last[len(last)-1:], operators) || word[0] == '['):
		case !comma && strings.ContainsAny(word[:1], operators):
			if strings.ContainsAny(last, operators) { // the second half of a range of npm's
				current.WriteByte(' ')
			}
		case depth > 0 || word == "@" || strings.HasSuffix(last, " @"):
			current.WriteByte(' ')
		default:
			packages = append(packages, last)
			current.Reset()
		}
		if current.Len() <= maxPackageSize { // past that it is refused anyway
			current.WriteString(word)
		}
		depth += strings.Count(word, "[") - strings.Count(word, "]")
		comma = false
	}
	if marker != "" { // pip's environment marker runs to the end of its line
		current.WriteString("; " + marker)
	}
	if current.Len() > 0 {
		packages = append(packages, current.String())
	}
	return packages
}

// uncommented cuts a line at a # that starts a word: one inside a URL stays.
func uncommented(line string) string {
	for i := range len(line) {
		if line[i] == '#' && (i == 0 || line[i-1] == ' ' || line[i-1] == '\t') {
			return line[:i]
		}
	}
	return line
}

func checkPackage(p string) error {
	first, _ := utf8.DecodeRuneInString(p)
	switch {
	case len(p) > maxPackageSize:
		return fmt.Errorf("dependency %.40q is over %d bytes", p, maxPackageSize)
	case first == '-':
		return fmt.Errorf("dependency %q looks like an option: list packages only", p)
	case first > unicode.MaxASCII || !unicode.IsLetter(first) && !unicode.IsDigit(first) && first != '@' && first != '_':
		return fmt.Errorf("dependency %q does not start with a package's name", p)
	case !utf8.ValidString(p) || strings.ContainsFunc(p, func(r rune) bool { return !unicode.IsPrint(r) }):
		return fmt.Errorf("dependency %q holds a character that cannot be printed", p)
	case strings.Count(p, "[") != strings.Count(p, "]"):
		return fmt.Errorf("dependency %q has an unmatched bracket", p)
	}
	return nil
}
