package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parseYAML returns the one document in data, or nil if there is none.
// The library takes UTF-8 and, after a byte order mark, UTF-16, with any line ending.
func parseYAML(data []byte) (*yaml.Node, error) {
	if err := checkSpaces(data); err != nil {
		return nil, err
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root, checkQuoting(root)
		case err != nil:
			return nil, explainSyntax(err)
		case isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: a second YAML document starts here: remove the \"---\"", document.Line)
		default:
			root = document.Content[0]
		}
	}
}

// checkSpaces finds what text copied from a web page has in place of indentation. To YAML it is part of a key.
func checkSpaces(data []byte) error {
	const noBreakSpace = "\u00a0"
	for i, line := range strings.Split(string(data), "\n") {
		key, value, _ := strings.Cut(strings.TrimLeft(line, " "), ":")
		if strings.HasPrefix(key, noBreakSpace) || !strings.Contains(key, "#") && strings.HasPrefix(value, noBreakSpace) {
			return fmt.Errorf("line %d: replace the no-break space (U+00A0) with a plain one", i+1)
		}
	}
	return nil
}

func explainSyntax(err error) error {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	switch {
	case strings.Contains(text, "unknown anchor"):
		// The library's text would repeat the value, which may be a secret.
		return errors.New("a value starts with * and names no YAML anchor: put it in quotes")
	case strings.Contains(text, "UTF-"), strings.Contains(text, "control characters"):
		text += ": save the file as UTF-8"
	case strings.Contains(text, "cannot start any token"):
		text += ": indent with spaces, not tabs; remove any ``` lines; quote a value that starts with @, ` or %"
	case strings.Contains(text, "alphabetic or numeric"):
		text += ": quote a value that starts with * or &"
	}
	return errors.New("not valid YAML: " + text)
}

// checkQuoting refuses a value such as !s3cret, which YAML reads as a tag on nothing, and one in a word
// processor's quotes, which YAML keeps as part of it.
func checkQuoting(n *yaml.Node) error {
	if n == nil {
		return nil
	}
	if n.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(n.Tag, "!!") || n.Anchor != "" && isNull(n) {
		return fmt.Errorf("line %d: a value that starts with ! or & must be in quotes", n.Line)
	}
	if n.Style == 0 && strings.IndexAny(n.Value, "“”„‘’") == 0 {
		return fmt.Errorf("line %d: replace the curly quotes with plain ones", n.Line)
	}
	for _, child := range n.Content {
		if err := checkQuoting(child); err != nil {
			return err
		}
	}
	return nil
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// scalars reads a list of single values, or one such value.
func scalars(n *yaml.Node) ([]string, error) {
	items := []*yaml.Node{n}
	if n.Kind == yaml.SequenceNode {
		items = n.Content
	}
	var texts []string
	for _, item := range items {
		if item = resolve(item); item.Kind != yaml.ScalarNode {
			return nil, errors.New("want a list of single values")
		}
		if !isNull(item) {
			texts = append(texts, item.Value)
		}
	}
	return texts, nil
}

// eachEntry visits the entries of a mapping that have a value, with keys in lower case.
func eachEntry(n *yaml.Node, visit func(key string, value *yaml.Node) error) error {
	if n.Kind != yaml.MappingNode {
		return errors.New("want a mapping of \"name: value\" lines")
	}
	lines := map[string]int{}
	for i := 0; i < len(n.Content); i += 2 {
		name, value := n.Content[i], resolve(n.Content[i+1])
		key := strings.ToLower(strings.TrimSpace(name.Value))
		if first, seen := lines[key]; seen {
			return fmt.Errorf("%s is given twice, on lines %d and %d", shownKey(key), first, name.Line)
		}
		lines[key] = name.Line
		if isNull(value) {
			continue
		}
		if err := visit(key, value); err != nil {
			return fmt.Errorf("%s: %w", shownKey(key), err)
		}
	}
	return nil
}

// shownKey quotes a key for a message. It stops where a mistyped line such as "token=abc: x" may hold a secret.
func shownKey(key string) string {
	if i := strings.IndexAny(key, "=: "); i >= 0 {
		return fmt.Sprintf("%.64q", key[:i+1]+"...")
	}
	return fmt.Sprintf("%.64q", key)
}

// fold makes pull_policy, pull-policy and PullPolicy one name.
func fold(name string) string {
	return strings.Map(func(r rune) rune {
		if r == '_' || r == '-' || r == ' ' {
			return -1
		}
		return r
	}, strings.ToLower(name))
}
