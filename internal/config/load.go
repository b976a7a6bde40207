package config

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/hbollon/go-edlib"
	"go.yaml.in/yaml/v3"
)

// FileVariable names the settings file when no flag does.
const FileVariable = ours + "CONFIG"

const maxFileBytes = 1 << 20

// Sources is where settings come from. A flag beats a variable, which beats the file.
type Sources struct {
	// File is a YAML file's path, or empty.
	File string
	// Environ holds NAME=value entries. An empty value counts as unset.
	Environ []string
	// Flags holds what was given on the command line, by flag name, in order.
	Flags map[string][]string
	// ForeignKeys makes a key in the file that resembles none of ours a warning instead of an error.
	ForeignKeys bool
}

// Load reads the settings. Its error names every bad value and unknown key, and never repeats a secret.
func Load(src Sources) (c *Config, warnings []string, err error) {
	c = fixedDefaults()
	l := loader{settings: c.settings()}
	if src.File != "" {
		l.readFile(src.File, src.ForeignKeys)
	}
	l.readEnviron(src.Environ)
	l.readFlags(src.Flags)
	if len(l.errs) == 0 {
		c.fitToHost()
		l.errs = c.conflicts()
	}
	if err := errors.Join(l.errs...); err != nil {
		return nil, l.warnings, err
	}
	return c, l.warnings, nil
}

// conflicts finds values that are each valid but cannot hold together.
func (c *Config) conflicts() (errs []error) {
	if c.DataDir == "" {
		errs = append(errs, errors.New("no data directory: HOME is not set, so give --data-dir"))
	}
	if c.UIDMin > c.UIDMax {
		errs = append(errs, fmt.Errorf("uid_min (%d) is above uid_max (%d)", c.UIDMin, c.UIDMax))
	}
	if (c.TLSCert == "") != (c.TLSKey == "") {
		errs = append(errs, errors.New("tls_cert and tls_key must be given together"))
	}
	return errs
}

type loader struct {
	settings []Setting
	errs     []error
	warnings []string
}

func (l *loader) failf(format string, args ...any) {
	l.errs = append(l.errs, fmt.Errorf(format, args...))
}

// set stores text, which was found at where.
func (l *loader) set(s Setting, where, text string) {
	switch err := s.value.text(text); {
	case err != nil && s.secret:
		l.failf("%s: %w", where, err)
	case err != nil:
		// An indented line below a value becomes part of it, and may be a secret.
		shown, _, _ := strings.Cut(strings.TrimSpace(text), " ")
		if shown != strings.TrimSpace(text) {
			shown += " ..."
		}
		l.failf("%s: bad value %.80q: %w", where, shown, err)
	}
}

func (l *loader) readFlags(flags map[string][]string) {
	for _, s := range l.settings {
		texts := flags[s.Flag()]
		if len(texts) > 1 && s.value.form == listForm {
			texts = []string{strings.Join(texts, ",")}
		}
		for _, text := range texts {
			l.set(s, "--"+s.Flag(), text)
		}
	}
}

func (l *loader) readEnviron(environ []string) {
	given := map[string]string{}
	for _, entry := range environ {
		if name, text, _ := strings.Cut(entry, "="); strings.TrimSpace(text) != "" {
			given[name] = text
		}
	}
	for _, s := range l.settings {
		if text, found := given[s.Variable]; found {
			l.set(s, s.Variable, text)
			delete(given, s.Variable)
		}
	}
	// The other prefixes are shared with tasks and clients, whose variables are no mistake.
	for name := range given {
		if key, found := strings.CutPrefix(name, ours); found && name != FileVariable {
			if s, found := l.resembled(key); found {
				l.warnings = append(l.warnings, fmt.Sprintf("%s is not a setting: did you mean %s?", name, s.Variable))
			}
		}
	}
}

func (l *loader) readFile(path string, foreignKeys bool) {
	root, err := readYAML(path)
	if err != nil {
		l.failf("settings file %s: %w", path, err)
	}
	if root == nil {
		return
	}
	entries := l.match(path, root, foreignKeys)
	for _, s := range l.settings {
		if e, found := entries[s.Key]; found {
			l.setNode(s, fmt.Sprintf("%s:%d: %s", path, e.line, s.Key), e.value)
		}
	}
}

type entry struct {
	line  int
	value *yaml.Node
}

// match finds the setting for each key in the file.
func (l *loader) match(path string, root *yaml.Node, foreignKeys bool) map[string]entry {
	keys := make(map[string]string, len(l.settings))
	for _, s := range l.settings {
		keys[fold(s.Key)] = s.Key
	}
	entries := map[string]entry{}
	for pair := range slices.Chunk(root.Content, 2) {
		name := pair[0]
		key, known := keys[fold(name.Value)]
		if !known {
			l.unknown(fmt.Sprintf("%s:%d", path, name.Line), name.Value, foreignKeys)
		} else if first, seen := entries[key]; seen {
			l.failf("%s:%d: %s is given twice, first on line %d", path, name.Line, key, first.line)
		} else {
			entries[key] = entry{name.Line, resolve(pair[1])}
		}
	}
	return entries
}

func (l *loader) unknown(where, key string, foreignKeys bool) {
	text := fmt.Sprintf("%s: unknown key %s", where, shownKey(key))
	switch s, found := l.resembled(key); {
	case found:
		l.failf("%s: did you mean %s?", text, s.Key)
	case foreignKeys:
		l.warnings = append(l.warnings, text+" is ignored")
	default:
		l.failf("%s: docs/settings.md lists the keys", text)
	}
}

func (l *loader) setNode(s Setting, where string, n *yaml.Node) {
	switch {
	case isNull(n), n.Kind == yaml.ScalarNode && strings.TrimSpace(n.Value) == "":
	case n.Kind == yaml.ScalarNode:
		l.set(s, where, n.Value)
	case s.value.tree == nil:
		l.failf("%s: want a single value, not a list or a mapping", where)
	default:
		if err := s.value.tree(n); err != nil {
			l.failf("%s: %w", where, err)
		}
	}
}

// resembled finds the setting whose key or variable is a slip or two away from name.
func (l *loader) resembled(name string) (best Setting, found bool) {
	name = fold(name)
	if len(name) > 64 {
		return best, false
	}
	nearest := 3
	if len(name) < 8 {
		nearest = 2
	}
	for _, s := range l.settings {
		for _, known := range []string{s.Key, s.Variable} {
			if distance := edlib.OSADamerauLevenshteinDistance(name, fold(known)); distance < nearest {
				best, found, nearest = s, true, distance
			}
		}
	}
	return best, found
}

// readYAML returns the mapping in a file, or nil if the file holds nothing.
func readYAML(path string) (*yaml.Node, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	if len(data) > maxFileBytes {
		return nil, errors.New("larger than 1 MiB")
	}
	root, err := parseYAML(data)
	if err != nil {
		return nil, err
	}
	if root != nil && root.Kind != yaml.MappingNode {
		return nil, fmt.Errorf("line %d: want lines of \"key: value\", with a space after the colon", root.Line)
	}
	return root, nil
}
