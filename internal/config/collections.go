package config

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/sandboxd/sandboxd/internal/language"
)

const listForm = "A,B"

// list is a YAML list, or text parted by commas.
func list(field *[]string, item parser[string]) value {
	store := func(texts []string) error {
		var items []string
		for _, text := range splitCommas(texts...) {
			v, err := item(text)
			if err != nil {
				return err
			}
			items = append(items, v)
		}
		*field = items
		return nil
	}
	return collection(listForm, func(text string) error { return store([]string{text}) }, func(n *yaml.Node) error {
		texts, err := scalars(n)
		if err != nil {
			return err
		}
		return store(texts)
	})
}

// allowList is a list that restricts only once it has an entry. In a file, "[]" reads as "nothing is allowed",
// so it is refused; a flag or a variable may still use it to lift the file's list.
func allowList(field *[]string) value {
	v := list(field, anyText)
	store := v.tree
	v.tree = func(n *yaml.Node) error {
		if err := store(n); err != nil || len(*field) > 0 {
			return err
		}
		return errors.New("an empty list would allow everything: name at least one entry, or remove the key")
	}
	return v
}

// table is a YAML mapping, or the text "key=value,key=value". It adds to what a weaker source gave.
func table(form string, set func(key, text string) error) value {
	text := func(text string) error {
		for _, pair := range splitCommas(text) {
			key, text, found := strings.Cut(pair, "=")
			if !found {
				return errors.New("want a mapping, or " + form)
			}
			if err := set(strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(text)); err != nil {
				return err
			}
		}
		return nil
	}
	return collection(form, text, func(n *yaml.Node) error {
		return eachEntry(n, func(key string, v *yaml.Node) error {
			if v.Kind != yaml.ScalarNode {
				return errors.New("want a single value")
			}
			return set(key, strings.TrimSpace(v.Value))
		})
	})
}

// collection lets a flag or a variable hold a list or a mapping in YAML's one-line form too.
func collection(form string, plain func(string) error, tree func(*yaml.Node) error) value {
	return value{form: form, tree: tree, text: func(text string) error {
		text = strings.TrimSpace(text)
		if !strings.HasPrefix(text, "[") && !strings.HasPrefix(text, "{") {
			return plain(text)
		}
		root, err := parseYAML([]byte(text))
		if err != nil {
			return err
		}
		return tree(root)
	}}
}

func onlyYAML(string) error { return errors.New("want a mapping, such as {name: ...}") }

func images(field *map[string]string) value {
	return table("LANGUAGE=IMAGE,...", func(name, image string) error {
		if name == "" || image == "" {
			return errors.New("want a language and an image")
		}
		put(field, name, image)
		return nil
	})
}

func mirrors(field *map[string]string) value {
	return table("KIND=URL,...", func(key, text string) error {
		kind, err := oneOf("pip", "npm", "go", "gem", "apk", "apt")(key)
		if err != nil {
			return fmt.Errorf("unknown kind of mirror: %w", err)
		}
		return mirror(field, kind).text(text)
	})
}

func mirror(field *map[string]string, kind string) value {
	return value{form: "URL", text: func(text string) error {
		address, err := httpURL(strings.TrimSpace(text))
		if err == nil {
			put(field, kind, address)
		}
		return err
	}}
}

// registryMirrors is a mapping from registries, or as Docker has it, a list for Docker Hub alone.
func registryMirrors(field *map[string][]string) value {
	set := func(registry string, texts []string) error {
		put(field, registry, splitCommas(texts...))
		return nil
	}
	return collection("URL,...", func(text string) error { return set("docker.io", []string{text}) }, func(n *yaml.Node) error {
		if n.Kind == yaml.MappingNode {
			return eachList(n, set)
		}
		texts, err := scalars(n)
		if err != nil {
			return err
		}
		return set("docker.io", texts)
	})
}

// packages does not split at commas, which "pydantic>=2,<3" holds.
func packages(field *map[string][]string) value {
	return collection("YAML", onlyYAML, func(n *yaml.Node) error {
		return eachList(n, func(name string, texts []string) error {
			put(field, name, texts)
			return nil
		})
	})
}

func languages(field *map[string]language.Definition) value {
	return collection("YAML", onlyYAML, func(n *yaml.Node) error {
		return eachEntry(n, func(name string, v *yaml.Node) error {
			var definition language.Definition
			err := decodeStruct(v, reflect.ValueOf(&definition).Elem())
			put(field, name, definition)
			return err
		})
	})
}

// decodeStruct is Node.Decode with our rules for keys: any letter case, and none unknown.
func decodeStruct(n *yaml.Node, target reflect.Value) error {
	return eachEntry(n, func(key string, v *yaml.Node) error {
		var known []string
		for field, value := range target.Fields() {
			name := field.Tag.Get("yaml")
			if fold(name) == fold(key) {
				return v.Decode(value.Addr().Interface())
			}
			known = append(known, name)
		}
		return errors.New("unknown key: want one of " + strings.Join(known, ", "))
	})
}

func eachList(n *yaml.Node, set func(key string, texts []string) error) error {
	return eachEntry(n, func(key string, v *yaml.Node) error {
		texts, err := scalars(v)
		if err != nil {
			return err
		}
		return set(key, texts)
	})
}

func put[V any](m *map[string]V, key string, v V) {
	if *m == nil {
		*m = map[string]V{}
	}
	(*m)[key] = v
}

func splitCommas(texts ...string) []string {
	var items []string
	for _, text := range texts {
		for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
			if item = strings.TrimSpace(item); item != "" {
				items = append(items, item)
			}
		}
	}
	return items
}
